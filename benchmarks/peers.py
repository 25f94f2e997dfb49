"""The four peers, each given a call in the form that it runs fastest, with everything prepared outside the timing."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.runtimes import onnx_session, openvino_request


class Problem(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    sees: Callable | None = None  # (sample, head, query, key) -> bool
    causal: bool = False  # `sees` is the plain causal mask
    key_lengths: torch.Tensor | None = None  # `sees` says just this

    def visible(self):
        """[B or 1, 1, Q or 1, K]."""
        sample = torch.arange(len(self.q)).view(-1, 1, 1, 1)
        query, key = torch.arange(self.q.shape[2]).view(1, 1, -1, 1), torch.arange(self.k.shape[2]).view(1, 1, 1, -1)
        return self.sees(sample, 0, query, key)

    def bias(self):
        if self.sees is None or self.causal:
            return None
        return torch.where(self.visible(), 0, torch.finfo(self.q.dtype).min).to(self.q.dtype)


def sdpa(problem, dropout=0.0):
    q, k, v = problem[:3]
    bias, grouped = problem.bias(), q.shape[1] != k.shape[1]
    return lambda: scaled_dot_product_attention(q, k, v, bias, dropout, problem.causal, enable_gqa=grouped)


def flex(problem):
    q, k, v = problem[:3]
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False)
    blocks = problem.sees and create_block_mask(problem.sees, len(q), None, q.shape[2], k.shape[2], device="cpu")
    return lambda: compiled(q, k, v, block_mask=blocks, enable_gqa=q.shape[1] != k.shape[1])


def onnx_runtime(problem):
    from onnx import TensorProto, helper

    q, k, v = problem[:3]
    batch, heads, queries, _ = q.shape
    if heads != k.shape[1]:
        return None  # the operator has no grouped heads
    feeds = {"q": q.transpose(1, 2).reshape(batch, queries, -1), "k": k, "v": v}
    if problem.key_lengths is not None:
        feeds["lengths"] = problem.key_lengths.int()
    elif (bias := problem.bias()) is not None:
        feeds["bias"] = bias
    feeds = {name: np.ascontiguousarray(tensor.numpy()) for name, tensor in feeds.items()}
    names = [name if name in feeds else "" for name in ("q", "k", "v", "", "lengths", "bias")]
    options = {"domain": "com.microsoft", "num_heads": heads, "unidirectional": int(problem.causal)}
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in feeds.items()
    ]
    output = helper.make_tensor_value_info("out", TensorProto.FLOAT, None)
    graph = helper.make_graph(
        [helper.make_node("MultiHeadAttention", names, ["out"], **options)], "peer", inputs, [output]
    )
    model = helper.make_model(
        graph, opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    )
    model.ir_version = 10
    session = onnx_session(model.SerializeToString())
    return lambda: session.run(None, feeds)[0].reshape(batch, queries, heads, -1).transpose(0, 2, 1, 3)


def openvino(problem):
    import openvino as ov
    from openvino import opset13

    arrays = [t.contiguous().numpy() for t in (*problem[:3], problem.bias()) if t is not None]
    batch, heads, queries, width = problem.q.shape
    if heads != problem.k.shape[1]:  # a group's heads become more queries, so that keys are not repeated
        arrays[0] = arrays[0].reshape(batch, problem.k.shape[1], -1, width)
    inputs = [opset13.parameter(array.shape, np.float32) for array in arrays]
    model = ov.Model([opset13.scaled_dot_product_attention(*inputs, causal=problem.causal)], inputs)
    request = openvino_request(model)
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0].reshape(batch, heads, queries, -1)


PEERS = {"SDPA": sdpa, "FlexAttention": flex, "ONNX Runtime": onnx_runtime, "OpenVINO": openvino}
