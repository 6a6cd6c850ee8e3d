"""A fitted classifier as a report."""

import numpy as np

from xnas.hop.classifier import PixelHopClassifier
from xnas.report.data import Disagreement, Size
from xnas.report.report import Report
from xnas.report.thumbnails import thumbnail
from xnas.tasks.pictures import as_picture

_SAMPLES, _SHOWN = 2000, 8


def report(classifier: PixelHopClassifier, images: np.ndarray, labels: np.ndarray) -> Report:
    """Its size, and the images on which it is surest of a wrong class."""
    rows = np.arange(0, len(labels), -(-len(labels) // _SAMPLES))
    probabilities, names = classifier.predict_proba(images[rows]), classifier.classes_.astype(str)
    found = Report(Size(classifier.n_macs_, classifier.n_parameters_), [], samples=len(rows))
    for at in np.argsort(-probabilities.max(1)):
        label, answer, sureness = (
            str(labels[rows[at]]),
            names[probabilities[at].argmax()],
            float(probabilities[at].max()),
        )
        if answer != label and len(found.disagreements) < _SHOWN:
            picture = thumbnail(as_picture(classifier.module_input(images[rows[at]][None])[0]))
            found.disagreements.append(
                Disagreement(sureness, f"label: {label}", f"model: {answer}, {sureness:.0%}", picture)
            )
    return found
