"""PixelHop++: image classifiers that are fitted hop by hop, without back-propagation."""
