"""An MLP whose weights are shared out over processes, with one kernel and no code to split it.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py
"""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import wave_lang.kernel.lang as tkl
import wave_lang.kernel.wave as tkw

M, N, K = tkl.sym.M, tkl.sym.N, tkl.sym.K


@tkw.wave()
def matmul(
    a: tkl.Memory[M, K, tkl.f32], b: tkl.Memory[N, K, tkl.f32], c: tkl.Memory[M, N, tkl.f32]
):
    @tkw.iterate(K, init_args=[tkl.Register[M, N, tkl.f32](0.0)])
    def total(acc):
        return tkw.mma(tkw.read(a), tkw.read(b), acc)

    tkw.write(total, c)


def main():
    torch.distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    torch.manual_seed(0)
    x, up, down = torch.randn(128, 256), torch.randn(1024, 256) / 16, torch.randn(256, 1024) / 32
    op = tkw.torch_op(matmul)

    hidden = op(distribute_tensor(x, mesh, [Replicate()]), distribute_tensor(up, mesh, [Shard(0)]))
    terms = op(hidden.relu(), distribute_tensor(down, mesh, [Shard(1)]))
    result = terms.full_tensor()  # the only message between the processes

    torch.testing.assert_close(result, (x @ up.T).relu() @ down.T, rtol=1e-4, atol=1e-4)
    if mesh.get_rank() == 0:
        print(f"The hidden layer is sharded along axis {hidden.placements[0].dim}.")
        print(f"The result is {terms.placements[0]}, and its sum is PyTorch's.")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
