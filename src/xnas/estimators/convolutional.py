"""Component analyses of multi-channel signals and images. None of them holds the patch matrix."""

from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from xnas.errors import DataError
from xnas.estimators.inputs import ArrayKind, check_choice, check_columns, check_whole, read_array
from xnas.estimators.layers import ExtendedConv
from xnas.estimators.linear import ExtendedLowRank, LowRank, normalised
from xnas.estimators.patches import Convolutional
from xnas.estimators.streaming import Solved
from xnas.subspace.convolutional import Autoencoder, crop_edges, field_of, stem
from xnas.subspace.extension import unit_scale
from xnas.subspace.moments import Moments
from xnas.subspace.problem import Problem
from xnas.subspace.rows import Affine, row_chunks


class KernelLeastSquares(Convolutional):
    """The convolution of X that comes closest to y (Eq. 34 of the XNAS paper): `DRCA` at full rank.

    `coef_` is `(n_targets, n_channels, *kernel)`, like the weight of a PyTorch convolution.
    """

    def __init__(
        self,
        kernel_size: int | tuple[int, ...] = 3,
        *,
        padding: str = "same",
        ridge: float = 0.0,
        fit_intercept: bool = True,
        targets: str = "auto",
    ) -> None:
        self.kernel_size = kernel_size
        self.padding = padding
        self.ridge = ridge
        self.fit_intercept = fit_intercept
        self.targets = targets

    def to_conv(self) -> nn.Module:
        """The `nn.Conv1d` or `nn.Conv2d` that computes `predict`, on channels-first input."""
        return self._layer(self._solution["predictor"])


class _EigenKernels(Convolutional, LowRank):
    def __init__(
        self,
        n_components: int | None = None,
        kernel_size: int | tuple[int, ...] = 3,
        *,
        padding: str = "same",
        ridge: float = 0.0,
        fit_intercept: bool = True,
        targets: str = "auto",
    ) -> None:
        self.n_components = n_components
        self.kernel_size = kernel_size
        self.padding = padding
        self.ridge = ridge
        self.fit_intercept = fit_intercept
        self.targets = targets

    @property
    def kernels_(self) -> Any:
        """The eigen-kernels, `(n_components, n_channels, *kernel)`; the same as `components_`."""
        return self.components_

    def to_conv(self) -> nn.Module:
        """Layers for channels-first input: the first computes `transform`, and all together `predict`."""
        encoder, predictor = self._solution["encoder"], self._solution["predictor"]
        decoder, given = self._solution["decoder"].T, self._problem.given
        bias = predictor.bias - encoder.bias @ decoder
        layers = self._layer(encoder), self._layer(Affine(decoder, bias), pointwise=True)
        if not given:
            return nn.Sequential(*layers)
        return ExtendedConv(*layers, self._layer(Affine(predictor.weights[:given], torch.zeros_like(bias))))


class DRCA(_EigenKernels):
    """Deep RCA: the few eigen-kernels whose channels predict the most of y. It is `RCA` on patches.

    X is `(N, H, W)` or `(N, H, W, C)`; with `kernel_size=(k,)` it is `(N, L)` or `(N, L, C)`. `y` is a map
    of X's size, a map with one position for each whole patch, or one target for each sample.

    Parameters
    ----------
    kernel_size : int, (length,) or (height, width)
    padding : "same" or "valid"
        Whether outputs keep the input's size, by repeating its edges. The fit uses whole patches either way.
    n_components, ridge, fit_intercept, targets
        As in `RCA`, whose attributes it has too, with weights shaped as kernels.
    """

    _needs_y = True


class EDRCA(ExtendedLowRank, DRCA):
    """Extended DRCA: `ERCA` on the patches of X and of the given channels A. Call `fit(X, y, A)`."""


class _Unsupervised(_EigenKernels):
    """The target is X itself: its centre tap (Eq. 36), or its whole patch (Eq. 37)."""

    kind: str
    targets = "auto"

    def _check_settings(self) -> None:
        super()._check_settings()
        check_choice("kind", self.kind, "rca", "pca")

    def _add(self, X: Any, y: Any, A: Any, classes: Any) -> Any:
        return super()._add(X, None, A, None)

    def _own_target(self, x: Tensor) -> Tensor:
        return crop_edges(x, self._kernel) if self.kind == "rca" else stem(x, self._kernel)

    def _rank_limits(self, problem: Problem, targets: int | None) -> dict[str, int]:
        if self.kind == "rca":
            return {"kind='rca' and n_channels": self.n_channels_in_}
        return {"n_channels × taps": problem.features}


class EDPCA(ExtendedLowRank, _Unsupervised):
    """Extended DPCA: the eigen-kernels of what the patches of the given channels A leave of X's.

    Call `fit(X, A=A)`. `predict(X, A)` rebuilds X (`kind="rca"`) or its patches (`kind="pca"`).
    """

    def __init__(
        self,
        n_components: int | None = None,
        kernel_size: int | tuple[int, ...] = 3,
        *,
        kind: str = "rca",
        padding: str = "same",
        ridge: float = 0.0,
        fit_intercept: bool = True,
    ) -> None:
        super().__init__(n_components, kernel_size, padding=padding, ridge=ridge, fit_intercept=fit_intercept)
        self.kind = kind


class DPCA(_Unsupervised):
    """Deep PCA: one convolution down to a few eigen-channels, and one back.

    Parameters
    ----------
    kind : "rca" or "pca"
        The eigen-kernels best span the centre tap (Eq. 36 of the XNAS paper), or the whole patch (Eq. 37).
    decoder : "signal" or "patches"
        The decoder rebuilds X (Eq. 38), or the patches of X (Eq. 39).
    refine : int
        Rounds of alternating least squares between the encoder and the decoder.
    n_components, kernel_size, padding, ridge, fit_intercept
        As in `DRCA`.

    Attributes
    ----------
    kernels_ : (n_components, n_channels, *kernel), each of unit length
    decoder_ : (n_outputs, n_components, *kernel)
    di_, lse_, ndi_ : the explained and the unexplained part of the decoder's target, and the explained share
    eigenvalues_, encoder_ndi_ : those of the encoder's eigenproblem, before any refinement
    """

    encoder_ndi_ = Solved()

    def __init__(
        self,
        n_components: int | None = None,
        kernel_size: int | tuple[int, ...] = 3,
        *,
        kind: str = "rca",
        decoder: str = "signal",
        refine: int = 0,
        padding: str = "same",
        ridge: float = 0.0,
        fit_intercept: bool = True,
    ) -> None:
        super().__init__(n_components, kernel_size, padding=padding, ridge=ridge, fit_intercept=fit_intercept)
        self.kind = kind
        self.decoder = decoder
        self.refine = refine

    def inverse_transform(self, X: Any) -> Any:
        """The signal, or its patches, from the eigen-channels."""
        rank = self.n_components_
        codes = self._maps(read_array(X, "X"), "X")
        if codes.shape[-1] != rank:
            raise DataError(f"X has {codes.shape[-1]} channels. Pass the {rank} that transform returns.")
        kind = ArrayKind.of(X, codes)
        outputs = self._apply(self._solution["reconstructor"], [codes], kind)
        return kind.export(outputs.squeeze(-1) if self._target_axes == self._axes else outputs)

    def to_conv(self) -> nn.Module:
        """Two layers for channels-first input, which compute `transform` and `inverse_transform`."""
        return nn.Sequential(*(self._layer(self._solution[step]) for step in ("encoder", "reconstructor")))

    def _check_settings(self) -> None:
        super()._check_settings()
        check_choice("decoder", self.decoder, "signal", "patches")
        check_whole("refine", self.refine, 0)

    def _own_target(self, x: Tensor) -> Tensor:
        field = field_of(self._kernel)
        self._check_fits(x, field)
        mend = "Use a smaller kernel or fewer channels, and check that channels are the last axis."
        check_columns(x.shape[-1] * prod(field), f"values in a {field} patch", mend)
        return super()._own_target(x)

    def _also_add(self, x: Tensor, y: Tensor, first: bool) -> None:
        if first:
            self._field_moments = Moments()
        for (rows,) in row_chunks([stem(x, field_of(self._kernel))], self._axes):
            self._field_moments.update(rows)

    def _solve(self) -> dict[str, Any]:
        solution, centred = super()._solve(), bool(self.fit_intercept)
        whole_patch, moments = self.decoder == "patches", self._field_moments
        pair = Autoencoder(moments.xx(centred), self._kernel, whole_patch, float(self.ridge))
        encoder, mean = solution["encoder"].weights, moments.mean_x * centred
        if self.refine:
            encoder = pair.refine(encoder, self.refine)
            encoder = encoder / unit_scale(encoder)
        decoder, di = pair.decode(encoder)
        shift = -self._products().mean_x @ encoder
        mean_codes = mean @ pair.spread(encoder) + shift.repeat_interleave(prod(self._kernel))
        return {
            "encoder": Affine(encoder, shift),
            "reconstructor": Affine(decoder, mean[pair.target] - mean_codes @ decoder),
            "components": self._shape_weights(encoder),
            "decoder": self._shape_weights(decoder),
            "di": di,
            "lse": (pair.energy - di).clamp(min=0),
            "ndi": normalised(di, pair.energy),
            "encoder_ndi": solution["ndi"],
            "eigenvalues": solution["eigenvalues"],
            "n_components": solution["n_components"],
        }

    def _predict(self, X: Any, A: Any) -> Any:
        return self.inverse_transform(self.transform(X))

    def _wanted(self, X: Any, y: Any) -> Any:
        x = self._read_input(X, first=False)
        inner = self._padded(x) if self.padding == "same" else crop_edges(x, self._kernel)
        return crop_edges(inner, self._kernel) if self.decoder == "signal" else stem(inner, self._kernel)
