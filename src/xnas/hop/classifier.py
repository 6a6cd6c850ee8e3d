"""`PixelHopClassifier`: PixelHop++ as a scikit-learn classifier."""

from typing import Any, Self

import numpy as np
import torch
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from xnas.errors import DataError
from xnas.estimators.inputs import as_data_errors, check_choice, check_non_negative, check_whole
from xnas.hop.default import fit_default
from xnas.hop.evidence import evidence
from xnas.hop.images import Images
from xnas.hop.network import count_parameters
from xnas.hop.paper import fit_paper
from xnas.hop.saab import HopEstimator
from xnas.hop.timing import Deadline
from xnas.hop.training_set import TrainingSet
from xnas.io.card import Card, Preprocessing, set_card
from xnas.progress import Progress
from xnas.search.budget import duration_ms
from xnas.search.latency import RUNTIMES

MAX_CLASSES = 2000


class PixelHopClassifier(ClassifierMixin, HopEstimator):
    """A small image classifier that is fitted hop by hop, without back-propagation.

    Images are `(N, H, W)` or `(N, H, W, C)`, uint8 or float. They are read in batches, so a memory map may be
    larger than memory. Up to a fifth, and at most about 2,000, are held out to calibrate the probabilities.

    Parameters
    ----------
    max_params : the most floats that the model may store. None allows about 15,000 plus 4,000 a class.
    max_macs : the most multiply-accumulates for one image.
    max_latency : the most time that one image may take on this machine, such as "50us" or "2ms".
    runtime : where that time counts: "pytorch" or "onnxruntime".
    method : "default", or "paper" for the pipeline of Chen et al. (2020).
    threshold : for "paper", the energy threshold T. Nodes under a tenth of it are left out.
    n_selected : for "paper", N_S: the most features of each hop. None takes all that the budget allows.
    lag_clusters : for "paper", the LAG outputs for each class.
    device : where PyTorch computes.
    random_state : fixes every random choice.
    verbose : shows progress bars on standard error.

    Attributes
    ----------
    classes_ : the sorted labels, in the order of the scores.
    module_ : the `nn.Module` that predicts: float `(N, C, H, W)` images in, class scores out. If the fit was
        on uint8, it takes pixels from 0 to 1.
    n_parameters_ : every float that `module_` stores.
    n_macs_ : its multiply-accumulates for one image.
    kernels_, parents_, energies_ : as in `SaabTree`. The default method's last hop is the discriminant one,
        which reads all channels and has no energies.
    """

    def __init__(
        self,
        max_params: int | None = None,
        *,
        max_macs: int | None = None,
        max_latency: str | None = None,
        runtime: str = "pytorch",
        method: str = "default",
        threshold: float = 1e-4,
        n_selected: int | None = None,
        lag_clusters: int = 1,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = 0,
        verbose: bool = False,
    ) -> None:
        self.max_params = max_params
        self.max_macs = max_macs
        self.max_latency = max_latency
        self.runtime = runtime
        self.method = method
        self.threshold = threshold
        self.n_selected = n_selected
        self.lag_clusters = lag_clusters
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any) -> Self:
        self._check_settings()
        images = Images(X, self.device)
        classes, labels = _encode(y, len(images))
        data = TrainingSet(images, labels, check_random_state(self.random_state), Progress(self.verbose))
        budget = None if self.max_params is None else int(self.max_params)
        if self.method == "paper":
            network, energies = fit_paper(data, budget, self.threshold, self.n_selected, self.lag_clusters)
        else:
            ms = duration_ms(self.max_latency)
            deadline = Deadline(ms, self.runtime, images.device) if ms else None
            network, energies = fit_default(data, budget, self.max_macs, deadline)
        preprocessing = Preprocessing(images.shape, std=(network.stack.byte_divisor / 255,), crop_mode="squash")
        set_card(network, Card(preprocessing, [str(name) for name in classes]))
        self.classes_, self.module_, self.n_parameters_ = classes, network, count_parameters(network)
        self.n_macs_ = network.n_macs
        self._describe(network.stack, energies)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """`(N, classes)` scores, or with two classes the `(N,)` log-odds of the second."""
        scores = self._scores(X)
        return scores[:, 1] if len(self.classes_) == 2 else scores

    def predict_proba(self, X: Any) -> np.ndarray:
        """`(N, classes)` calibrated probabilities."""
        return softmax(self._scores(X).astype(np.float64), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        best = self._scores(X).argmax(1)
        return self.classes_[best]

    def explain(self, image: Any) -> np.ndarray:
        """For one image, `(H, W)`: how far the predicted class's log-odds fall when each region is hidden."""
        [pixels] = self.module_input([image])
        return evidence(self.module_, pixels).cpu().numpy()

    def module_input(self, X: Any) -> torch.Tensor:
        """Images as `module_` and its ONNX form take them: float32 `(N, C, H, W)`."""
        check_is_fitted(self)
        return Images.for_model(X, self.module_.stack).read(slice(None)).contiguous()

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        stack = self.module_.stack
        return Images.for_model(X, stack).map_all(self.module_, stack.batch_size)

    def _check_settings(self) -> None:
        check_choice("method", self.method, "default", "paper")
        check_non_negative("threshold", self.threshold)
        check_whole("lag_clusters", self.lag_clusters, 1)
        for name in ("max_params", "max_macs", "n_selected"):
            if getattr(self, name) is not None:
                check_whole(name, getattr(self, name), 1)
        check_choice("runtime", self.runtime, *RUNTIMES)
        if self.max_latency is not None and not duration_ms(self.max_latency):
            raise DataError(f'max_latency must be a time with its unit, such as "50us", not {self.max_latency!r}.')
        if self.method == "paper" and (self.max_macs or self.max_latency):
            raise DataError(
                "The paper's method has no budget for MACs or latency. Raise `threshold`, or use the default."
            )


def _encode(y: Any, images: int) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, and each image's place among them."""
    try:
        with as_data_errors():
            y = column_or_1d(y.cpu() if isinstance(y, torch.Tensor) else y)
            check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
    except TypeError as error:
        raise DataError(f"The labels cannot be sorted ({error}). Make them all text or all integers.") from error
    if len(labels) != images:
        raise DataError(f"There are {images:,} images but {len(labels):,} labels. Give one label an image.")
    if len(classes) < 2:
        raise DataError(f"Every image is of the one class {str(classes[0])!r}. Add images of another class.")
    if len(classes) > MAX_CLASSES:
        raise DataError(f"{len(classes):,} classes pass the limit of {MAX_CLASSES:,}. Merge some of them.")
    return classes, labels
