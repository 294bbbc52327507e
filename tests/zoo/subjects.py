"""A small model of any type under eager, with inputs that it runs on, and its twins under other implementations."""

import contextlib
import copy
import functools
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from ..support.models import build
from .inputs import UNUSED_IDS, candidates, padded, text_name
from .kinds import TEXT_KINDS, auto_class
from .reference import watching
from .shrinking import small_config

_MOST_PARAMETERS, NEW_TOKENS = 50e6, 3


class Subject(NamedTuple):
    kind: str
    auto: type
    config: PreTrainedConfig
    eager: PreTrainedModel
    inputs: dict

    @property
    def padded_inputs(self):
        continues_them = self.kind not in ("masked", "CLIP-like") and "decoder_input_ids" not in self.inputs
        return padded(self.inputs, "left" if continues_them else "right")

    @property
    def has_decoder(self):
        """Whether it has an encoder and a decoder."""
        return "decoder_input_ids" in self.inputs or (self.kind == "vision" and self.config.is_encoder_decoder)

    @property
    def generates(self):
        return self.kind != "masked" and text_name(self.inputs) and self.eager.can_generate()

    def twin(self, implementation):
        """It takes eager's tensors, since drawing its own would be most of the time that a type takes."""
        eager, config = self.eager, copy.deepcopy(self.config)
        with no_init_weights():
            model = self.auto.from_config(config, attn_implementation=implementation, dtype=torch.float32)
        for listing in (eager.named_parameters, eager.named_buffers):
            for name, tensor in listing(remove_duplicate=False):
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, tensor)
        return model.eval()

    @staticmethod
    def run(model, inputs):
        _seed()
        return model(**inputs, output_attentions=True)

    @staticmethod
    def run_asking_in_config(model, inputs):
        """It asks for hidden states too, which must not disturb the order of the outputs."""
        configs = [part.config for part in model.modules() if isinstance(part, PreTrainedModel)]
        for config in configs:
            config.output_attentions = config.output_hidden_states = True
        try:
            _seed()
            return model(**inputs)
        finally:
            for config in configs:
                config.output_attentions = config.output_hidden_states = False

    def generate(self, model):
        inputs = self.padded_inputs
        options = {"do_sample": False, "num_beams": 1, "max_new_tokens": NEW_TOKENS}
        options |= dict.fromkeys(("output_logits", "output_attentions", "return_dict_in_generate"), True)
        if "decoder_input_ids" in inputs:
            options["decoder_start_token_id"] = int(inputs["decoder_input_ids"][0, 0])
        model.generation_config.pad_token_id = 0  # BLIP passes its own, so it cannot be an option
        _seed()
        return model.generate(**inputs, **options, logits_processor=[functools.partial(_dictate, iter(UNUSED_IDS.T))])


def _seed():
    """Some models draw numbers in eval mode. torch.manual_seed would also queue a call for each kind of device."""
    torch.default_generator.manual_seed(0)


def _dictate(tokens, input_ids, scores):
    """A random model might repeat a token, stop early, or write an image's placeholder."""
    return torch.full_like(scores, -torch.inf).scatter(1, next(tokens)[:, None], 0)


def prediction(output):
    """The logits, without the infinite ones that stand for padding or forbidden tokens."""
    logits = output["logits_per_text" if "logits_per_text" in output else "logits"]
    return logits.where(~logits.isinf(), 0)


def _build_if_small(config, auto):
    sizes = {}

    def count(module, name, parameter):
        sizes[id(module), name] = parameter.numel()
        if parameter.numel() > 1e4 and sum(sizes.values()) > _MOST_PARAMETERS:
            raise MemoryError

    config.architectures = config.architectures or []  # an auto class with several models looks here
    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        model = build(config, "eager", auto)
    for name, parameter in model.named_parameters():
        if "gate" in name and not parameter.any():  # a closed gate would shut the image out
            parameter.data.fill_(1)
    return model


def _uses_its_media(subject, output):
    others = {
        name: torch.rand_like(each) if each.is_floating_point() else each for name, each in subject.inputs.items()
    }
    return not prediction(output).allclose(prediction(subject.run(subject.eager, others)), rtol=0, atol=1e-4)


def _first_that_runs(kind, auto, config):
    eager = _build_if_small(config, auto)
    for inputs in candidates(kind, eager):
        subject = Subject(kind, auto, config, eager, inputs)
        with contextlib.suppress(Exception), watching(eager) as calls:
            output = subject.run(eager, subject.inputs)
            first = list(calls)
            assert prediction(output).isfinite().all() and (kind in TEXT_KINDS or _uses_its_media(subject, output))
            return subject, output, first
    return None


def find_subject(kind, model_type):
    """Returns the subject, with eager's output and calls on its inputs, or None if no small model runs."""
    found = None
    for depth in (4, None) if kind in TEXT_KINDS else (4,):
        with contextlib.suppress(Exception):  # the config is at fault: nothing of ours runs here
            config = small_config(model_type, depth, **({"is_decoder": True} if kind == "causal" else {}))
            found = _first_that_runs(kind, auto_class(kind, model_type), config) or found
        if found and any(name.endswith("attentions") and value for name, value in found[1].items()):
            break
    return found
