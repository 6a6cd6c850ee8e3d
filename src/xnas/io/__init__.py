"""Images and arrays in; models in and out."""
