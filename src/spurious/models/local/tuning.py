"""Fine-tuning a local model in place, with LoRA."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import get_linear_schedule_with_warmup

from spurious.errors import SpuriousError
from spurious.models.local.activations import create_single_pass_decoder, get_blocks, record_outputs
from spurious.models.local.checkpoint import ADAPTER_CONFIG
from spurious.models.local.model import LocalModel
from spurious.transcripts.transcript import Transcript

_RANK = 16
_REFERENCE_WEIGHT_STD = 0.02
_WARMUP_STEPS = 10
_SAVE_STEPS = 25


class Tuning:
    def __init__(self, model: LocalModel, layers: Iterable[int], seed: int) -> None:
        blocks = get_blocks(model)
        targets = {module for layer in layers for module in blocks[layer].modules() if type(module) is torch.nn.Linear}
        target_names = [name for name, module in model.network.named_modules() if module in targets]
        model.decoder_choice  # noqa: B018  The self-check must see the base network.
        self._model = model
        # One model's weights can be ten times another's, and one learning rate should suit both.
        alpha = max(1, round(_RANK * median(float(target.weight.std()) for target in targets) / _REFERENCE_WEIGHT_STD))
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            config = LoraConfig(r=_RANK, lora_alpha=alpha, target_modules=target_names, task_type="CAUSAL_LM")
            self._peft_model: Any = get_peft_model(model.network, config)
        config.base_model_name_or_path, config.revision = model.checkpoint.name, model.checkpoint.commit

    def disable_adapter(self) -> AbstractContextManager[None]:
        return self._peft_model.disable_adapter()  # type: ignore[no-any-return]

    def compute_answers(self, transcript: Transcript, questions: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return the last layer's states on the transcript and each answer's log-probabilities, with gradients."""
        prompts = self._model.encode_questions(transcript, questions)
        with record_outputs(get_blocks(self._model)[-1:]) as outputs:
            logits = create_single_pass_decoder(self._model).start(prompts)
        return outputs[0][: len(prompts[0].prefix)].float().to(logits.device), logits.float().log_softmax(-1)

    def train(
        self, compute_losses: Callable[[int], Iterable[Tensor]], step_count: int, learning_rate: float, state_path: Path
    ) -> Iterator[int]:
        """Yield the number of completed steps after each. A run resumes from `state_path`, if that exists."""
        weights = [weight for weight in self._peft_model.parameters() if weight.requires_grad]
        optimizer, first_step = torch.optim.AdamW(weights, weight_decay=0), 0
        if state_path.is_file():
            first_step, saved_weights, optimizer_state = torch.load(state_path, map_location="cpu")
            optimizer.load_state_dict(optimizer_state)
            for weight, saved_weight in zip(weights, saved_weights, strict=True):
                weight.data.copy_(saved_weight)
        # The schedule starts at its second step, since the first has a learning rate of 0.
        optimizer.param_groups[0]["initial_lr"] = learning_rate
        schedule = get_linear_schedule_with_warmup(optimizer, _WARMUP_STEPS, step_count + 1, last_epoch=first_step)
        for step in range(first_step, step_count):
            optimizer.zero_grad()
            for loss in compute_losses(step):
                loss.backward()
            if not torch.nn.utils.clip_grad_norm_(weights, 1.0).isfinite():
                raise SpuriousError(f"Training diverged at step {step + 1}. Lower --rate, or use --dtype float32.")
            optimizer.step()
            schedule.step()
            if (step + 1) % _SAVE_STEPS == 0 or step + 1 == step_count:
                temporary_path = state_path.with_suffix(".tmp")
                torch.save((step + 1, [weight.data for weight in weights], optimizer.state_dict()), temporary_path)
                temporary_path.replace(state_path)
            yield step + 1

    def save(self, directory: Path) -> None:
        """Write an adapter that `hf/DIRECTORY` opens. The config is written last, so a partial adapter never loads."""
        with TemporaryDirectory(dir=directory, prefix=".") as temporary_directory:
            self._peft_model.save_pretrained(temporary_directory, save_embedding_layers=False)
            for filename in ("adapter_model.safetensors", ADAPTER_CONFIG):
                Path(temporary_directory, filename).replace(directory / filename)
