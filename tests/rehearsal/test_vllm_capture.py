"""vLLM capture on the strict device. The worker extension is the real one, and vLLM around it is a small stand-in."""

import sys
from types import SimpleNamespace

import pytest
import torch

from hf_attn_scores import backends, spec
from hf_attn_scores.engines import scoring
from hf_attn_scores.engines.selection import READOUTS
from hf_attn_scores.maps.tensor import in_fp32
from hf_attn_scores.vllm import Worker, protocol, transfer

from ..support.oracle import assert_close
from ..viewer.pages import told
from .device import DEVICE, on_device, on_host, watching

HEADS, KV_HEADS, LAYERS = 8, 2, 3
PADDING = 3  # a CUDA graph runs on more tokens than the batch has


@pytest.fixture(autouse=True)
def _surroundings(as_cuda, monkeypatch):
    modules = {
        "vllm.config": SimpleNamespace(CUDAGraphMode=None),
        "vllm.distributed": SimpleNamespace(get_tensor_model_parallel_rank=lambda: 0),
        "vllm.model_executor.layers.attention": SimpleNamespace(Attention=Attention),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(backends, "choose", lambda *_: backends.REFERENCE)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, threads make these tiny operations ten times slower
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def late_copies(monkeypatch):
    """As on a GPU, a copy to the host that does not block lands only when the host waits for a later event."""
    queue, copy = [], torch.Tensor.copy_

    def copy_later(target, source, non_blocking=False):
        if not (non_blocking and target.is_cpu and not source.is_cpu):
            return copy(target, source, non_blocking)
        queue.append((target, on_host(source).clone()))
        return target.fill_(torch.nan)

    class Event:
        def record(self):
            self.earlier = len(queue)

        def synchronize(self):
            for at, entry in enumerate(queue[: self.earlier]):
                if entry:
                    copy(*entry)
                    queue[at] = None

    monkeypatch.setattr(torch.Tensor, "copy_", copy_later)
    monkeypatch.setattr(torch.get_device_module(DEVICE.type), "Event", Event)
    return queue


class Impl:
    scale, logits_soft_cap = 0.2, 4.0

    def __init__(self):
        self.sinks, self.alibi_slopes = on_device(torch.linspace(-1, 2, HEADS)), on_device(torch.rand(HEADS) / 50)

    def forward(self, layer, query, key, value):
        layer.calls += 1


class Attention:
    num_heads, num_kv_heads, kv_cache_dtype, attn_type = HEADS, KV_HEADS, "auto", "decoder"
    kv_sharing_target_layer_name, use_alibi_sqrt, has_sink = None, False, True

    def __init__(self, head_size, sliding_window):
        self.head_size, self.sliding_window, self.impl, self.calls = head_size, sliding_window, Impl(), 0


class GpuWorker:
    """The methods of vLLM's worker that the extension wraps. Queries and keys come from `text`."""

    def __init__(self, vllm_config):
        self.modules = list(vllm_config.compilation_config.static_forward_context.values())
        self.device, self.dtype = DEVICE, vllm_config.model_config.dtype
        self.model_runner = SimpleNamespace(prepare_inputs=lambda batch: batch)
        self.text, self.read = {}, {}  # of each request: a tensor for each layer, and how many tokens have run
        self.without_keys, self.bypassed = set(), set()
        self.layer_records = []

    def load_model(self):
        pass

    def determine_available_memory(self):
        self._forward([torch.zeros(2, HEADS + KV_HEADS, each.head_size) for each in self.modules], has_cache=False)

    def compile_or_warm_up_model(self):
        self._forward([torch.zeros(2, HEADS + KV_HEADS, each.head_size) for each in self.modules])

    def execute_model(self, step):
        counts = dict(reversed(step.num_scheduled_tokens.items()))  # the runner has an order of its own
        positions = [self.read[name] for name in counts]
        self.model_runner.prepare_inputs(SimpleNamespace(req_ids=list(counts), num_computed_tokens_np=positions))
        batch = []
        for number, module in enumerate(self.modules):
            rows = [self.text[name][number][self.read[name] :][:count] for name, count in counts.items()]
            batch.append(torch.cat([*rows, torch.full((PADDING, HEADS + KV_HEADS, module.head_size), torch.nan)]))
        self._forward(batch)
        self.read.update({name: self.read[name] + count for name, count in counts.items()})

    def _forward(self, batch, has_cache=True):
        self.layer_records = []
        for number, (module, packed) in enumerate(zip(self.modules, batch)):
            q, k = on_device(packed.to(self.dtype)).split([HEADS, KV_HEADS], 1)
            k = None if has_cache and number in self.without_keys else k
            with watching() as record:
                if number not in self.bypassed:
                    module.impl.forward(module, q, k, k)
            self.layer_records.append(record)
            packed.fill_(torch.nan)  # the next layer reuses the memory


class Engine(GpuWorker, Worker):
    def __init__(self, vllm_config):
        super().__init__(vllm_config)
        self.selections, self.new = {}, []

    def start(self):
        self.load_model()
        self.determine_available_memory()
        self.compile_or_warm_up_model()
        return self

    def add(self, name, prompt, most=8, is_captured=True, **options):
        shapes = [(prompt + most, HEADS + KV_HEADS, each.head_size) for each in self.modules]
        self.text[name], self.read[name] = [torch.randn(shape).to(self.dtype).float() for shape in shapes], 0
        params = SimpleNamespace(extra_args=None, clone=lambda: params)
        if is_captured:
            self.selections[name] = protocol.Model([self.hfa_describe()]).select(**options)
            params = protocol.Order("ticket", self.selections[name]).attach_to(params)
        self.new.append(SimpleNamespace(req_id=name, sampling_params=params, prompt_token_ids=[0] * prompt))

    def step(self, **counts):
        new, self.new = self.new, []
        self.execute_model(SimpleNamespace(scheduled_new_reqs=new, finished_req_ids=set(), num_scheduled_tokens=counts))

    def collect(self, name, generated):
        return protocol.merge([self.hfa_collect("ticket", name, generated)], self.selections[name])

    def expected(self, name, number, prompt):
        """The chosen probabilities of one layer, by the textbook, in float64."""
        module, length, selection = self.modules[number], self.read[name], self.selections[name]
        q, k = self.text[name][number][:length].double().transpose(0, 1).split([HEADS, KV_HEADS])
        logits = 4 * torch.tanh(0.2 * q @ k.repeat_interleave(HEADS // KV_HEADS, 0).mT / 4)
        logits += on_host(module.impl.alibi_slopes)[:, None, None] * torch.arange(length)
        behind = torch.arange(length)[:, None] - torch.arange(length)
        logits.masked_fill_((behind < 0) | (behind >= (module.sliding_window or length)), -torch.inf)
        sinks = on_host(module.impl.sinks)[:, None, None].expand(-1, length, 1)
        p = torch.cat([logits, sinks], 2).softmax(2)[None, selection.heads[number], :, :-1]
        return p[:, :, list(selection.row_range(prompt, length))]

    def assert_maps_are_right(self, name, prompt, tolerance=1e-5):
        maps = self.collect(name, self.read[name] - prompt + 1)
        assert list(maps) == list(self.selections[name].heads)
        for number, attention in maps.items():
            assert attention.dtype == self.dtype
            assert_close(in_fp32(attention), self.expected(name, number, prompt), tolerance)


def engine(dtype=torch.float32, sizes=(16, 24, 16)):
    torch.manual_seed(0)
    layers = {f"model.layers.{at}.attn": Attention(size, 9 if at == 1 else None) for at, size in enumerate(sizes)}
    ones = ("world", "tensor_parallel", "data_parallel", "decode_context_parallel", "prefill_context_parallel")
    config = SimpleNamespace(
        model_config=SimpleNamespace(
            dtype=dtype, use_mla=False, is_encoder_decoder=False, is_mm_prefix_lm=False, runner_type="generate"
        ),
        parallel_config=SimpleNamespace(
            worker_extension_cls=protocol.WORKER, use_ubatching=False, **{f"{each}_size": 1 for each in ones}
        ),
        cache_config=SimpleNamespace(cache_dtype="auto", kv_sharing_fast_prefill=False),
        compilation_config=SimpleNamespace(cudagraph_mode=None, pass_config=None, static_forward_context=layers),
        speculative_config=None,
    )
    return Engine(vllm_config=config)


CHOICES = [{}, {"heads": [7, 0, 2]}, {"rows": "generated"}, {"heads": [5], "rows": slice(2, 4)}]


@pytest.mark.parametrize("requests", [1, 4, 64])
def test_a_layer_makes_one_transfer_and_no_wait_whatever_the_batch(requests):
    worker, names = engine().start(), [f"r{at}" for at in range(requests)]
    for at, name in enumerate(names):
        worker.add(name, 5, **CHOICES[at % len(CHOICES)])
    for tokens in (5, 1, 1):
        with watching() as step:
            worker.step(**dict.fromkeys(names, tokens))
        assert [each.to_host for each in step.transfers] == [False] + [True] * LAYERS  # the index goes first
        assert len(step.operations) == 2 * LAYERS
        assert not [wait for record in worker.layer_records for wait in record.waits]


def test_pinned_memory_does_not_grow_with_what_is_captured():
    worker = engine().start()
    with watching() as record:
        for name in ("a", "b"):
            worker.add(name, 200)
            for _ in range(20):
                worker.step(**{name: 10})
        worker.collect("a", 1)
    assert len(record.pinned) == 2 and sum(record.pinned) <= 4 * worker.text["a"][1][:10].nbytes * LAYERS


def test_large_steps_share_one_buffer(monkeypatch):
    monkeypatch.setattr(transfer, "_SMALL_STEP_BYTES", 10_000)
    worker = engine().start()
    worker.add("a", 60)
    with watching() as record:
        for _ in range(3):
            worker.step(a=20)
            assert not [wait for layer in worker.layer_records for wait in layer.waits]
    assert len(record.pinned) == 1


def test_a_small_step_is_not_waited_for_until_the_next_is_launched(late_copies):
    worker = engine().start()
    worker.add("a", 1)
    for _ in range(3):
        worker.step(a=1)
        assert all(late_copies[-LAYERS:]) and not any(late_copies[:-LAYERS])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 4e-3)])
@pytest.mark.parametrize("small_step_bytes", [0, 20_000, 1 << 30])
def test_each_request_gets_its_own_values(late_copies, monkeypatch, small_step_bytes, dtype, tolerance):
    monkeypatch.setattr(transfer, "_SMALL_STEP_BYTES", small_step_bytes)
    worker = engine(dtype).start()
    worker.add("whole", 21)
    worker.add("other", 4, is_captured=False)
    worker.add("pairs", 7, heads=[(2, 6), (0, 1), (2, 0), (2, 7)], rows=slice(3, 9))
    worker.step(whole=2, other=4, pairs=5)
    worker.add("reply", 13, layers=[1, 2], heads=[4, 3], rows="generated")
    worker.add("no_rows", 2, layers=1, rows=slice(50, None))
    worker.step(pairs=2, whole=19, reply=6, other=1, no_rows=2)
    worker.step(other=1)
    worker.step(reply=7, whole=1, pairs=1)
    worker.read["pairs"] = 0  # it was preempted
    worker.step(whole=1, pairs=4, reply=1)
    worker.step(whole=1, pairs=6, reply=1)
    worker.assert_maps_are_right("whole", 21, tolerance)
    worker.step(pairs=1, reply=1)
    for name, prompt in (("pairs", 7), ("reply", 13), ("no_rows", 2)):
        worker.assert_maps_are_right(name, prompt, tolerance)


@pytest.mark.parametrize("missed", [0, 1, 2])
def test_a_layer_that_a_step_bypassed_is_not_filled_from_stale_memory(missed):
    worker = engine().start()
    worker.add("hit", 3)
    worker.add("spared", 3, layers=[0, 2])
    for step in range(3):
        worker.bypassed = {1} if step == missed else set()
        worker.step(hit=1, spared=1)
    with pytest.raises(RuntimeError, match=f"token {missed} never went through"):
        worker.collect("hit", 1)
    worker.assert_maps_are_right("spared", 3)


@pytest.mark.parametrize("fault", ["shape", "dtype"])
def test_unexpected_tensors_fail_the_request_and_not_the_step(fault):
    worker = engine().start()
    worker.add("a", 3)
    if fault == "shape":
        worker.modules[1].num_kv_heads += 1
    else:
        worker.dtype = torch.float16
    worker.step(a=3)
    assert [each.calls for each in worker.modules] == [3] * LAYERS
    with pytest.raises(RuntimeError, match=r"layer \d got \[6, "):
        worker.collect("a", 1)


def test_a_request_past_the_limit_pins_nothing(monkeypatch):
    monkeypatch.setenv("HF_ATTN_SCORES_CAPTURE_BYTES", "20000")
    worker = engine().start()
    worker.add("long", 100)
    worker.add("short", 3)
    worker.step(long=6, short=2)  # which leaves no room for one more token
    with watching() as record:
        worker.step(long=94, short=1)
    assert sum(record.pinned) < 20_000
    with pytest.raises(RuntimeError, match="HF_ATTN_SCORES_CAPTURE_BYTES"):
        worker.collect("long", 1)
    worker.assert_maps_are_right("short", 3)


@pytest.mark.parametrize("readout", [None, "entropy"])
@pytest.mark.parametrize(("piece_bytes", "share"), [(1 << 30, 1.2), (1 << 17, 0.3)])
def test_scoring_holds_a_piece_of_one_layer(monkeypatch, readout, piece_bytes, share):
    monkeypatch.setattr(scoring, "_PIECE_BYTES", piece_bytes, raising=False)

    def row_pass(logits, *_):
        """Allocates what a fused kernel does: its results."""
        lse, residual, moments = (logits.q.new_zeros(*logits.shape[:3], width) for width in (1, 1, 4))
        return None, spec.Normalizer(lse, residual), moments, "reference"

    monkeypatch.setattr(backends.REFERENCE, "forward", row_pass)
    worker = engine(sizes=(128, 128, 128)).start()
    worker.add("a", 128, most=0, readout=readout)
    worker.step(a=128)
    with watching() as record:
        worker.collect("a", 1)
    layer_bytes = worker.text["a"][0].nbytes
    assert 0 < record.peak_bytes < share * layer_bytes and record.live_bytes == 0
    assert sum(each.bytes for each in record.transfers if each.to_host) < layer_bytes / 10


@pytest.mark.parametrize("heads", [None, [7, 0, 2], [4, 5, 6]])
@pytest.mark.parametrize("piece_bytes", [1, 4000, 7000])
def test_pieces_join_to_the_whole(monkeypatch, piece_bytes, heads):
    worker, results = engine(sizes=(16,)).start(), []
    monkeypatch.setattr(scoring, "_PIECE_BYTES", piece_bytes)
    for name, readout in (("map", None), ("readouts", list(READOUTS))):
        torch.manual_seed(1)
        worker.add(name, 20, heads=heads, readout=readout)
        worker.step(**{name: 20})
        results.append(worker.collect(name, 1)[0])
    attention, readouts = results
    assert_close(attention, worker.expected("map", 0, 20))
    assert [x["label"] for x in told(attention)[0]["sheets"]] == [f"0.{x}" for x in heads or range(attention.shape[1])]
    for name, readout in READOUTS.items():
        assert_close(readouts[name], readout(attention))


def test_a_model_that_passes_no_keys_is_refused_at_the_start():
    worker = engine()
    worker.without_keys = set(range(LAYERS))
    with pytest.raises(ValueError, match=r"passes attention none.*TRITON_ATTN.*flash_scores"):
        worker.start()


def test_a_layer_that_gets_no_keys_is_refused_before_any_request():
    worker = engine()
    worker.without_keys, worker.modules[2].kv_sharing_target_layer_name = {1, 2}, "model.layers.0.attn"
    worker.start()
    assert not any("forward" in vars(each.impl) for each in worker.modules)
    with pytest.raises(ValueError, match=r"Layer 1 .* no keys.*flash_scores.*: \[0\]"):
        worker.add("a", 4)
    with pytest.raises(ValueError, match=r"Layer 2 .* reads the keys of model\.layers\.0\.attn"):
        worker.add("a", 4, layers=2)
    worker.add("a", 4, layers=0)
    worker.step(a=4)
    worker.assert_maps_are_right("a", 4)


def test_keys_that_go_missing_after_the_start_are_named():
    worker = engine().start()
    worker.without_keys = {1}
    worker.add("hit", 4)
    worker.add("spared", 4, layers=[0, 2])
    worker.step(hit=4, spared=4)
    with pytest.raises(RuntimeError, match=r"in layer 1, .* no keys.*flash_scores"):
        worker.collect("hit", 1)
    worker.assert_maps_are_right("spared", 4)
    with pytest.raises(ValueError, match=r"Layer 1 .* no keys"):
        worker.add("next", 4)
