"""What a model is trained on and judged by: the user's loss and metric, and a teacher."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from xnas.errors import DataError
from xnas.graph.cloning import clone, in_mode
from xnas.graph.failures import raise_if_out_of_memory
from xnas.graph.layout import in_fastest_layout
from xnas.graph.tape import leaves
from xnas.graph.traced import Traced, first_weight
from xnas.io.batches import Batch
from xnas.statistics.context import Context
from xnas.statistics.correlation import main_output
from xnas.statistics.objective import Loss, Objective
from xnas.tasks import Task
from xnas.training.feed import Share


@dataclass(frozen=True)
class Verdict:
    score: float
    loss: float

    @property
    def rank(self) -> tuple[float, float]:
        return (self.score, -self.loss) if math.isfinite(self.score + self.loss) else (-math.inf, -math.inf)


def implied_task(traced: Traced, batches: Sequence[Batch], loss: Loss | None) -> str | None:
    """The usual loss settles what an output means, where an untrained model's values cannot."""
    targets, tape = batches[0].targets, traced.examples[0].tape
    if loss is not None or targets is None or len(tape.outputs) > 1:
        return None
    rank = len(tape.shapes[tape.outputs[0]])
    if targets.is_floating_point():
        return "regress" if rank <= 2 else None
    return "classify" if rank == 2 else "segment" if rank == targets.dim() + 1 else None


class Criterion:
    """Without targets, the model is to imitate the original, by the task's divergence."""

    def __init__(
        self,
        traced: Traced,
        task: Task,
        batches: Sequence[Batch],
        loss: Loss | None,
        metric: Loss | None,
        context: Context,
    ) -> None:
        self.traced, self.task, self.batches, self.context = traced, task, batches, context
        self.objective = Objective(traced, loss, batches)
        self.teacher = in_fastest_layout(clone(traced.model, share=True).requires_grad_(False), traced)
        self.has_other_teacher, first = False, batches[0]
        if (output := main_output(self.outputs(self.teacher, first))) is None:
            raise DataError("The model returns no floating-point tensor to train on.")
        whole = task.name == "classify" if first.targets is None else not first.targets.is_floating_point()
        self.classifies = whole and output.dim() > 1 and output.shape[1] > 1
        self._metric = metric or (_accuracy if self.classifies else None)
        usual = ("accuracy" if self.objective.supervised else "agreement") if self.classifies else "−loss"
        self.metric_name = usual if metric is None else getattr(metric, "__name__", "score").strip("<_>")
        forms = {each.training: [each.tape.shapes[slot][1:] for slot in each.tape.outputs] for each in traced.examples}
        self._answers_in_training = forms.get(True, [])[: len(forms[False])] == forms[False]

    def take_teacher(self, teacher: nn.Module) -> bool:
        """Imitate another model in place of the original, if its outputs have the same shapes."""
        teacher = in_mode(clone(teacher, share=True, dtype=self.traced.dtype), False).requires_grad_(False)
        if first_weight(teacher).device != self.traced.device:
            teacher = clone(teacher).to(self.traced.device)
        try:
            shapes = [
                [each.shape for each in self.outputs(model, self.batches[0])] for model in (self.teacher, teacher)
            ]
        except RuntimeError as error:
            raise_if_out_of_memory(error)
            return False
        if fits := shapes[0] == shapes[1]:
            self.teacher, self.has_other_teacher = in_fastest_layout(teacher, self.traced), True
        return fits

    def outputs(self, model: nn.Module, batch: Batch) -> list[Tensor]:
        """A detector decodes its boxes only in evaluation mode, so for imitation all but its layers run in that."""
        inputs, decoding = batch.to(self.traced.device, self.traced.dtype), []
        if model.training and batch.targets is None and not self._answers_in_training:
            decoding = [module for module in model.modules() if module.training and any(module.children())]
        for module in decoding:
            module.training = False
        try:
            return [self._exact(each) for each in leaves(self.traced.call(model, inputs))]
        finally:
            for module in decoding:
                module.training = True

    def loss(self, outputs: list[Tensor], batch: Batch, distill: bool) -> Tensor:
        if batch.targets is None:
            return self._imitation(outputs, batch)
        loss = self.objective.mean_loss(outputs, batch)
        if distill and self._answers_in_training:
            return loss.lerp(self._imitation(outputs, batch), self.context.settings.teacher_share)
        return loss

    @torch.no_grad()
    def judge(self, model: nn.Module, shares: Iterable[Share]) -> Verdict:
        """The means over all processes' shares."""
        model = in_fastest_layout(clone(model, share=True).eval(), self.traced)
        sums = torch.zeros(3, dtype=torch.float64)
        for batch, samples in shares:
            outputs = self.outputs(model, batch)
            loss = float(self.loss(outputs, batch, distill=False))
            score = -loss if self._metric is None else float(self._score(self._metric, outputs, batch))
            sums += samples * torch.tensor([score, loss, 1], dtype=torch.float64)
        score, loss, samples = torch.stack(self.context.processes.gather(sums)).sum(0).tolist()
        return Verdict(score / samples, loss / samples)

    def is_trained(self) -> bool:
        """Whether the original's loss is clearly lower on the right targets than on other samples' targets."""
        if not self.objective.supervised:
            return True
        losses = torch.zeros(2)
        for batch in self.batches:
            assert batch.targets is not None
            outputs, wrong = self.outputs(self.teacher, batch), Batch(None, batch.targets.roll(1, 0), batch.size)
            losses += torch.tensor([float(self.objective.mean_loss(outputs, each)) for each in (batch, wrong)])
        return bool(losses[0] < 0.7 * losses[1])

    def _score(self, metric: Loss, outputs: list[Tensor], batch: Batch) -> Any:
        if batch.targets is not None:
            targets = self._exact(batch.targets.to(self.traced.device))
        else:
            taught: Any = main_output(self._taught(batch))
            targets = taught.argmax(1) if self.classifies else taught
        return torch.as_tensor(metric(outputs[0] if len(outputs) == 1 else outputs, targets)).cpu().double().mean()

    @torch.no_grad()
    def _taught(self, batch: Batch) -> list[Tensor]:
        return self.outputs(self.teacher, batch)

    def _imitation(self, outputs: list[Tensor], batch: Batch) -> Tensor:
        ideal = self._taught(batch)
        with torch.autocast(self.traced.device.type, enabled=False):
            return self.task.divergence(ideal, outputs[: len(ideal)]).mean()

    def _exact(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.traced.dtype).contiguous() if tensor.is_floating_point() else tensor


def _accuracy(output: Tensor | list[Tensor], targets: Tensor) -> Tensor:
    scores: Any = output if isinstance(output, Tensor) else main_output(output)
    return 100 * (scores.argmax(1) == targets).cpu().double().mean()
