"""Compile each launch of a 7B layer to machine code, with no GPU, and fail if one spills registers to memory."""

import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from megatron_ara.engine.kernels import norm, rope, softmax, tiles
from megatron_ara.engine.kernels.scaling import Site


def launch_everything():
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, requires_grad=dtype == torch.bfloat16)

    hidden, wide, per_token = empty(64, 3072), empty(64, 46080), empty(64, dtype=torch.float32)
    codes = tiles.cast(hidden, Site())
    tiles.transpose(codes)
    tiles.cast(hidden, Site(), transposed=True)
    tiles.cast_gradient(hidden, Site())
    tiles.swiglu_backward(wide, empty(64, 23040), tiles.swiglu(wide, Site()).unit, Site())
    for branch in (None, hidden):
        for site in (None, Site()):
            norm.add_and_norm(hidden, branch, empty(3072), 1e-6, site)[0].sum().backward()
    for angles in (None, empty(64, 1, 1, 256, dtype=torch.float32)):
        rope.split_and_rotate(empty(64, 5120), angles, 4, 256)[0].sum().backward()
    head = softmax.FusedSoftmax()
    head.gradient(wide, head.normaliser(wide), empty(64, dtype=torch.int64), per_token)


def main():
    h100 = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(h100)
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    launch_everything()
    assert len({kernel.name for kernel in compiled.values()}) == 9
    for kernel in compiled.values():
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        print(f"{kernel.name}: {registers} registers, {stack} bytes of stack, {kernel.metadata.shared} shared")
        assert stack <= 32  # sine and cosine keep that much for large angles


if __name__ == "__main__":
    main()
