"""What is known about a model beyond its weights: how to prepare its images and what its outputs mean."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from xnas.graph.cloning import is_from
from xnas.io.preprocessing import Preprocessing as Preprocessing


@dataclass(frozen=True)
class Card:
    preprocessing: Preprocessing | None = None
    classes: list[str] | None = None
    """For each output: an optional WordNet id, then its names with commas between them."""
    task: str | None = None
    """What the outputs mean: one of `xnas.tasks.NAMES`."""
    white: float | None = None
    """The value that stands for white in image files of more than 8 bits, where they do not say."""
    share: float = 1
    """Of its MACs, what `shrink` has left since the model was last trained by `learn`."""


def set_card(model: nn.Module, card: Card) -> None:
    """The card travels with the model through copies, `shrink` and `save`."""
    vars(model)["_xnas_card"] = card


def card_of(model: nn.Module, images: Any = None) -> Card:
    """The card that was set, or else what a library's model says about itself; at the size of `images`, if given."""
    card = vars(model).get("_xnas_card") or _stated_card(model)
    own = card.preprocessing
    if own is None or getattr(model, "any_size", False) or not isinstance(images, Tensor) or images.dim() != 4:
        return card
    if images.shape[1:] == own.input_size or images.shape[1] != own.input_size[0]:
        return card
    return replace(card, preprocessing=replace(own, input_size=images.shape[1:], crop_pct=1.0))


def _stated_card(model: Any) -> Card:
    if is_from(model, "transformers.modeling_utils"):
        names = [str(name) for _, name in sorted((model.config.id2label or {}).items())]
        # ImageNet's folders are named by their WordNet ids, which these names lack.
        names = (len(names) == 1000 and names[0].startswith("tench") and imagenet_classes()) or names
        return Card(classes=None if all(name.startswith("LABEL_") for name in names) else names)
    if is_from(model, "ultralytics.nn.tasks"):
        size = dict(getattr(model, "args", {})).get("imgsz") or 640
        shape = model.yaml.get("channels", 3), *((size, size) if isinstance(size, int) else size)
        mode = "center" if getattr(model, "task", None) == "classify" else "letterbox"
        return Card(Preprocessing(shape, crop_mode=mode), [str(name) for _, name in sorted(model.names.items())])
    return _timm_card(model)


def _timm_card(model: Any) -> Card:
    config = getattr(model, "pretrained_cfg", None)
    if not isinstance(config, dict) or not {"input_size", "mean", "std"} <= config.keys():
        return Card()
    channels = getattr(model, "in_chans", config["input_size"][0])
    fields = {name: config[name] for name in Preprocessing.__dataclass_fields__ if config.get(name)}
    if channels != config["input_size"][0]:
        fields |= {name: [sum(fields[name]) / len(fields[name])] for name in ("mean", "std")}
    fields["input_size"] = (channels, *(built_size(model) or config["input_size"][1:]))
    outputs = getattr(model, "num_classes", 0)
    classes = config.get("label_names") or (imagenet_classes(outputs) if outputs == config.get("num_classes") else None)
    return Card(Preprocessing(**fields), list(classes) if classes and len(classes) == outputs else None)


def built_size(model: Any) -> tuple[int, ...] | None:
    """The `img_size` that a timm model was built for."""
    for part in (getattr(model, name, None) for name in ("patch_embed", "stem")):
        if size := getattr(part, "img_size", None):
            return (size, size) if isinstance(size, int) else tuple(size)
    return None


def imagenet_classes(count: int = 1000) -> list[str] | None:
    """Those of the version of ImageNet that has so many, if there is one."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    if (subset := infer_imagenet_subset({"num_classes": count})) is None:
        return None
    info = ImageNetInfo(subset)
    return [f"{wnid} {info.label_name_to_description(wnid, detailed=False)}" for wnid in info.label_names()]
