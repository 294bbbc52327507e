"""onnxruntime's GroupQueryAttention, set up as a server would run it for one decoding step."""

import torch
from torch import Tensor

from .timing import Contestant


def decoding_step(q: Tensor, k: Tensor, v: Tensor) -> Contestant:
    """Attends from `q` [1,H,1,D] to all keys. The result is [1,1,H*D]."""
    import onnxruntime
    from onnx import TensorProto, helper

    (_, heads, _, size), (_, kv_heads, keys, _) = q.shape, k.shape
    newest = {"q": q, "k": k[:, :, -1:], "v": v[:, :, -1:]}
    inputs = {name: each.reshape(1, 1, -1).contiguous() for name, each in newest.items()}
    inputs |= {"past_k": k.clone(), "past_v": v.clone()}
    inputs |= {"last": torch.tensor([keys - 1], dtype=torch.int32), "total": torch.tensor([keys], dtype=torch.int32)}
    # The same buffers serve as past and present, or it would copy the cache.
    outputs = {"out": torch.empty(1, 1, heads * size), "present_k": inputs["past_k"], "present_v": inputs["past_v"]}

    def described(tensors: dict[str, Tensor]) -> list[object]:
        kinds = {torch.float32: TensorProto.FLOAT, torch.int32: TensorProto.INT32}
        return [helper.make_tensor_value_info(name, kinds[each.dtype], each.shape) for name, each in tensors.items()]

    sizes = {"num_heads": heads, "kv_num_heads": kv_heads}
    node = helper.make_node("GroupQueryAttention", list(inputs), list(outputs), domain="com.microsoft", **sizes)
    graph = helper.make_graph([node], "step", described(inputs), described(outputs))
    domains = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or its threads slow the others
    model = helper.make_model(graph, opset_imports=domains, ir_version=10).SerializeToString()
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    for bind, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, each in tensors.items():
            bind(name, "cpu", 0, each.numpy().dtype, tuple(each.shape), each.data_ptr())

    def run() -> Tensor:
        session.run_with_iobinding(binding)
        return outputs["out"]

    run.inputs = inputs  # the binding holds only their addresses
    return run
