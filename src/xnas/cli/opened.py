"""A model opened from the command line, with its preprocessing, class names and task settled."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

from xnas.cli import settling
from xnas.cli.models import open_model
from xnas.cli.output import warn
from xnas.cli.source import Source
from xnas.errors import DataError, ModelError
from xnas.graph.cloning import unwrapped
from xnas.graph.replay import Player
from xnas.io.annotations import Masks, with_boxes
from xnas.io.arrays import ArrayImages
from xnas.io.batches import call
from xnas.io.card import Card, card_of, imagenet_classes, set_card
from xnas.io.classes import by_name, implied_classes, outputs_for, read_classes
from xnas.io.data import Split
from xnas.io.devices import batch_size, loader_workers, usual_device
from xnas.io.images import Images
from xnas.progress import Progress
from xnas.tasks import Task, find_task

_SHOWN = 16


class Opened:
    def __init__(self, source: Source, data: Split | None = None) -> None:
        """`data` helps to settle what the model does not state."""
        self.source, self.device = source, usual_device(source.device)
        self.given = open_model(source)
        """In its library's wrapper, if it has one."""
        self.model = unwrapped(self.given).to(self.device).eval()
        card, images = card_of(self.model), data.images if data else []
        named = source.task or ("image" if getattr(self.model, "any_size", False) else card.task)
        self.white = source.white or card.white
        if (stated := card.preprocessing) is None:
            self.preprocessing = settling.assumed(self.model, images, source, named)
        else:
            stated = settling.fine_tuned(self.model, stated, images, source) if source.is_tuned else stated
            self.preprocessing = settling.overridden(stated, source)
        self.classes = self._classes(card.classes, data)
        set_card(self.model, Card(self.preprocessing, self.classes, named, self.white, card.share))
        self._player = Player(self.model, call)
        self.task = self._task(data, named)
        set_card(self.model, replace(card_of(self.model), task=self.task.name))

    def _classes(self, stated: list[str] | None, data: Split | None) -> list[str] | None:
        if (file := self.source.classes) is not None:
            built_in = str(file) == "imagenet" and not file.is_file()
            return imagenet_classes(getattr(self.model, "num_classes", 1000)) if built_in else read_classes(file)
        if stated and self.source.is_tuned:
            # A user's weights may be for other classes, even if there are as many.
            with suppress(DataError):
                if data and by_name(sorted(set(map(str, data.labels()))), stated):
                    return stated
            warn("The classes of these weights are not known. `--classes FILE` or `--classes imagenet` names them.")
            return None
        return stated

    def _task(self, data: Split | None, named: str | None) -> Task:
        batches = [self.example()]
        if data is not None:
            some = self._dataset(data.part(range(0, len(data.images), -(-len(data.images) // _SHOWN))), None, False)
            shown = default_collate([some[at] for at in range(len(some))])
            batches = list(settling.like_weights(shown, self.model).split(self.batch_size))
        shape = self._outputs(batches[0])[0].shape[1:]
        task = find_task(self.model, batches, named)
        classes = set(data.classes) if data and isinstance(data.classes, list) else ()
        # One output for each of the data's classes is a classifier's, whatever it looks like.
        if named is None and task.name in ("embed", "regress") and shape == (len(classes),) != (1,):
            return find_task(self.model, batches, "classify")
        return task

    @property
    def batch_size(self) -> int:
        return batch_size(self.example().numel(), self.device)

    def example(self) -> Tensor:
        return settling.noise(self.preprocessing.input_size, self.model)

    def dataset(self, split: Split, labels: Any = None) -> Images | ArrayImages:
        return self._dataset(split, labels, crops=self.task.name == "image")

    def _dataset(self, split: Split, labels: Any, crops: bool) -> Images | ArrayImages:
        if isinstance(split.images, list):
            return Images(split.images, self.preprocessing, labels, crops, self.white)
        return ArrayImages(split.images, self.preprocessing, labels, self._white_of(split.images))

    def _white_of(self, images: np.ndarray) -> float | None:
        """None for numbers that are already what the model takes."""
        some, own = images[:: max(1, len(images) // 256)], self.preprocessing
        asked = self.source.mean or self.source.std
        if self.white or images.dtype == np.uint8:
            return self.white or 255
        if not asked and (some.min() < 0 or own.mean == (0,)):
            return None
        return 255 if some.min() >= 0 and some.max() > 2 and max(own.mean + own.std) <= 1 else 1

    def labelled(self, split: Split) -> Images | ArrayImages:
        """With the labels that the task is graded by."""
        if self.task.name == "classify":
            return self.dataset(split, self.outputs_for(split.labels()))
        if self.task.name == "embed":
            return self.dataset(split, np.unique(split.labels(), return_inverse=True)[1].tolist())
        if self.task.name == "detect" and split.files:
            files, boxes = with_boxes(split, self.preprocessing, self.classes, self.task.classes)
            if missing := len(split.files) - len(files):
                warn(f"{missing:,} images are not listed in the COCO file, and are left out.")
            return self.dataset(replace(split, images=files), boxes)
        if self.task.name == "segment" and split.files:
            return self.dataset(split, Masks(split, self.preprocessing, self.task.classes))
        raise DataError(
            f"The model's task is taken to be `{self.task.name}`, for which {split.place} holds no labels that xnas "
            "reads. Name another `--task`, or give the labels in Python."
        )

    def outputs_for(self, labels: Sequence[Any]) -> list[int]:
        """A model without class names takes on those that the labels imply."""
        outputs = len(self._answers(self.example())[0])
        if self.classes is None and (implied := implied_classes(labels, outputs)):
            warn("The model has no class names, so classes are matched by their order. `--classes FILE` names them.")
            self.classes = implied
            set_card(self.model, replace(card_of(self.model), classes=implied))
        return outputs_for(labels, self.classes, outputs)

    def loader(self, dataset: Images | ArrayImages, size: int, **settings: Any) -> DataLoader:
        workers = loader_workers(4 * size * self.example().numel(), self.device)
        return DataLoader(dataset, size, num_workers=workers, **settings)

    def answers(self, dataset: Images | ArrayImages, stage: str) -> Iterator[tuple[list[Any], list[Any]]]:
        """Batch by batch, in order: the task's answers, and any labels."""
        loader: Any = self.loader(dataset, self.batch_size, collate_fn=_with_listed_labels)
        return ((self._answers(images), labels) for images, labels in Progress().track(loader, stage))

    def _answers(self, images: Tensor) -> list[Any]:
        return self.task.answers(self._outputs(images), images.shape[2:])

    @torch.no_grad()
    def _outputs(self, images: Tensor) -> list[Tensor]:
        try:
            outputs = self._player.start(settling.like_weights(images, self.model)).finish()
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            raise DataError(
                f"The model fails on images of shape {tuple(images.shape[1:])} ({error}). Check `--size`."
            ) from error
        if not outputs or outputs[0].isnan().any():
            raise ModelError("The model gives NaN or no tensor. Check its weights, `--mean` and `--std`.")
        return [each.float() if each.is_floating_point() else each for each in outputs]


def _with_listed_labels(samples: list[Any]) -> tuple[Tensor, list[Any]]:
    """Images differ in their number of boxes, so labels are not stacked."""
    if isinstance(samples[0], Tensor):
        return torch.stack(samples), []
    return torch.stack([image for image, _ in samples]), [label for _, label in samples]
