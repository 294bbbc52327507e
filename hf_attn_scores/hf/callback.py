"""hf_attn_scores.AttentionStatsCallback: watches attention during training."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_callback import PrinterCallback, ProgressCallback, TrainerCallback

from ..engines.head_scores import row_scores
from ..errors import warn
from ..maps import readouts
from ..maps.tensor import AttentionMap
from ..plots import heat_maps, require_matplotlib
from . import compat
from .enabling import enabled_for
from .layer_state import listening, state_of
from .layers import AttentionLayers, evaluating, transformers_model
from .statistics import HeadTotals, by_replica, first_tokens, real_rows

_PREFIX = "attention/"
_HEAT_MAP_SIZE = 128

Figures = dict[tuple[int, str], Tensor]


class AttentionStatsCallback(TrainerCallback):
    """Reports each layer's entropy, max logit, sink mass and first-token mass at a `Trainer`'s logging steps.

    They come from that step's own training batches, without padded rows, over all processes. They reach
    ``state.log_history`` and everything in `report_to` as ``attention/entropy/layer_3`` and so on. A model
    that does not run flash_scores is enabled for those steps.

    Args:
        per_head: Also report each head, as ``attention/entropy/layer_3/head_5``.
        probe: A fixed batch of model inputs. Its figures are reported under ``attention/probe/``, and heat maps of
            its first item go to ``output_dir/attention/`` and to TensorBoard.
        min_entropy: Warn when a head's mean entropy, in nats, falls below this.
        max_logit: Warn when a head's largest logit rises above this.

    Raises:
        TypeError: A limit is not a number, or `probe` is not a batch of tensors.
        ImportError: `probe` is given, and matplotlib is not installed.
        ValueError: The model's layers have no numbers, or their attention cannot be seen.

    Example:
        >>> from transformers import Trainer, TrainingArguments
        >>> ids = tokenizer("Attention is all you need.").input_ids
        >>> arguments = TrainingArguments("run", max_steps=1, logging_steps=1, optim="sgd", save_strategy="no")
        >>> rows, callback = [{"input_ids": ids, "labels": ids}], hfa.AttentionStatsCallback()
        >>> trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[callback])
        >>> result = trainer.train()
        {'loss': ...}
        >>> trainer.state.log_history[0]["attention/entropy/layer_12"] > 0
        True
    """

    def __init__(
        self,
        *,
        per_head: bool = False,
        probe: Mapping[str, Any] | None = None,
        min_entropy: float | None = None,
        max_logit: float | None = None,
    ) -> None:
        for name, limit in (("min_entropy", min_entropy), ("max_logit", max_logit)):
            if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int | float)):
                raise TypeError(f"`{name}` must be a number or None, not {limit!r}.")
        if probe is not None:
            if not isinstance(probe, Mapping) or not any(isinstance(value, Tensor) for value in probe.values()):
                raise TypeError('`probe` must be a batch of model inputs, like tokenizer(text, return_tensors="pt").')
            require_matplotlib()
        self._per_head, self._probe, self._min_entropy, self._max_logit = per_head, probe, min_entropy, max_logit
        self._watching = contextlib.ExitStack()
        self._totals: HeadTotals | None = None
        self._pending: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watching.close()  # an exception may have ended the last run in the middle of a step
        self._totals, self._pending = None, {}
        self._model: nn.Module = kwargs["model"]
        self._found = layers = AttentionLayers(self._model)
        self._paths = layers.visible(list(layers.numbered.values()))
        self._layers = {layers.modules[path]: number for number, path in layers.numbered.items()}
        self._shards = layers.head_shards
        self._warned: set[tuple[int, str, int]] = set()
        # Reporters come before a user's callbacks, and would never see what one adds to the logs.
        self._handler = compat.calling_callback_handler()
        self._handler.callbacks = _ordered(self._handler.callbacks, first=self)

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watching.close()
        if _will_log(args, state, kwargs.get("train_dataloader")):
            self._totals = self._watching.enter_context(self._measuring())

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watching.close()
        totals, self._totals = self._totals, None
        if totals is None:
            return
        figures = totals.figures(self._shards, over_all_processes=True)
        self._pending = self._as_logs(figures, _PREFIX)
        if state.is_world_process_zero:
            self._warn_of_trouble(figures, state.global_step)
        if self._probe is not None:
            self._pending |= self._run_probe(self._probe, args, state)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self._pending and "loss" in logs:
            logs.update(self._pending)
            state.log_history[-1].update(self._pending)
            self._pending = {}

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._watching.close()

    @contextlib.contextmanager
    def _measuring(self, pictures: dict[int, Tensor] | None = None) -> Iterator[HeadTotals]:
        """Adds up each layer's figures while the block runs, and puts a heat map of each in `pictures`, if given."""
        totals, unpadded = HeadTotals(), {}

        def note_labels(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            share, labels = state_of(module).share, kwargs.get("labels")
            unpadded[0 if share is None else share.number] = None if labels is None else labels != -100

        @torch.no_grad()
        def measure(layer: int, attention: AttentionMap) -> None:
            for number, part in enumerate(by_replica(attention.detach())):  # type: ignore[arg-type]
                measure_part(layer, part, unpadded.get(number))

        def measure_part(layer: int, attention: AttentionMap, labelled: Tensor | None) -> None:
            real = real_rows(attention)
            if labelled is not None:
                real &= labelled.to(real.device)
            scores = row_scores(attention, first_token_mass=first_tokens(attention, real))
            if readouts.logits_of(attention) is not None:  # streamed or patched weights have none
                scores["max_logit"] = readouts.max_logit(attention)
            for name, values in scores.items():
                totals.add(layer, name, values, real)
            if pictures is not None:
                tokens = real[0].nonzero()[:, 0]
                picture = attention[0].mean(0)[tokens][:, tokens]
                pictures[layer] = readouts.pool(picture, min(len(tokens), _HEAT_MAP_SIZE), reduce="max").cpu()

        with contextlib.ExitStack() as stack:
            model = transformers_model(self._model)
            if model is not None and model.config.is_encoder_decoder:  # only the labels show a decoder's padding
                stack.enter_context(self._model.register_forward_pre_hook(note_labels, with_kwargs=True))
            stack.enter_context(enabled_for(self._found, self._paths, [], "record"))
            stack.enter_context(listening({each: functools.partial(measure, n) for each, n in self._layers.items()}))
            yield totals

    def _as_logs(self, figures: Figures, prefix: str) -> dict[str, float]:
        logs = {}
        for (layer, name), heads in figures.items():
            key = f"{prefix}{name}/layer_{layer}"
            logs[key] = float(heads.max() if name == "max_logit" else heads.mean())
            if self._per_head:
                logs |= {f"{key}/head_{head}": value for head, value in enumerate(heads.tolist())}
        return logs

    def _warn_of_trouble(self, figures: Figures, step: int) -> None:
        checks = {"entropy": (self._min_entropy, torch.lt, "below"), "max_logit": (self._max_logit, torch.gt, "above")}
        for (layer, name), heads in figures.items():
            limit, crosses, side = checks.get(name, (None, torch.lt, ""))
            crossed = [] if limit is None else crosses(heads, limit).nonzero()[:, 0].tolist()
            if new := [head for head in crossed if (layer, name, head) not in self._warned]:
                self._warned |= {(layer, name, head) for head in new}
                values = ", ".join(f"head {head} ({heads[head]:.3g})" for head in new)
                warn(
                    f"At step {step}, attention {name.replace('_', ' ')} in layer {layer} is {side} {limit}: {values}. "
                    "This often comes before the loss diverges. A lower learning rate or QK-norm may help.",
                    UserWarning,
                )

    def _run_probe(self, probe: Mapping[str, Any], args: Any, state: Any) -> dict[str, float]:
        inputs = {name: value.to(args.device) if isinstance(value, Tensor) else value for name, value in probe.items()}
        pictures: dict[int, Tensor] = {}
        with torch.no_grad(), evaluating(self._model), self._measuring(pictures) as totals:
            self._model(**inputs)
        if state.is_world_process_zero:
            figure = heat_maps({f"layer {n}": each for n, each in pictures.items()}, f"step {state.global_step}")
            folder = Path(args.output_dir) / "attention"
            folder.mkdir(parents=True, exist_ok=True)
            figure.savefig(folder / f"step-{state.global_step}.png")
            for writer in filter(None, (getattr(each, "tb_writer", None) for each in self._handler.callbacks)):
                writer.add_figure(f"{_PREFIX}probe", figure, state.global_step)
        return self._as_logs(totals.figures(self._shards, over_all_processes=False), f"{_PREFIX}probe/")


class _SpareTheConsole(TrainerCallback):
    """Takes our figures out of the logs just before they are printed, where they would bury the loss."""

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        for key in [key for key in logs if key.startswith(_PREFIX)]:
            del logs[key]


def _ordered(callbacks: list[TrainerCallback], first: TrainerCallback) -> list[TrainerCallback]:
    others = [each for each in callbacks if each is not first and not isinstance(each, _SpareTheConsole)]
    ends_with_printer = bool(others) and isinstance(others[-1], PrinterCallback | ProgressCallback)
    return [first, *others[:-1], _SpareTheConsole(), others[-1]] if ends_with_printer else [first, *others]


def _will_log(args: Any, state: Any, dataloader: Any) -> bool:
    """Predicts whether the coming step is logged. Trainer decides that after the step, when its attention is gone."""
    step = state.global_step + 1
    if step == 1 and args.logging_first_step:
        return True
    if args.logging_strategy == "steps":
        return step % state.logging_steps == 0 or step >= state.max_steps
    if args.logging_strategy != "epoch":
        return False
    try:
        steps_an_epoch = math.ceil(len(dataloader) / args.gradient_accumulation_steps)
    except TypeError:  # any step of a stream may turn out to be its last
        return True
    return step % steps_an_epoch == 0 or step >= state.max_steps
