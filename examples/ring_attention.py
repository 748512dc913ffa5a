"""Ring attention: each rank holds a piece of the sequence, and keys and values travel round.

    python examples/ring_attention.py --ranks 2

The ranks here are processes on this machine's CPU, joined by gloo over loopback. With NCCL and a
GPU for each rank, `ring_attention` stays as it is. It trains: gradients travel the other way.
"""

import argparse
import os
import tempfile

import torch
from torch import Tensor, distributed

import tuner


def ring_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool = False) -> Tensor:
    """Attention over the whole sequence for this rank's queries. Rank r holds the r-th piece."""
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    piece, outputs, lses = torch.stack([key, value]), [], []
    for step in range(ranks):
        # The next piece travels while this one is computed.
        arriving = torch.empty_like(piece)
        transfers = _pass_on(piece.detach(), arriving, 1) if step < ranks - 1 else []
        owner = (rank - step) % ranks
        if owner <= rank or not is_causal:
            diagonal = is_causal and owner == rank
            output, lse = tuner.attention(query, *piece, is_causal=diagonal, return_lse=True)
            outputs.append(output)
            lses.append(lse)
        for transfer in transfers:
            transfer.wait()
        piece = _Passed.apply(piece, arriving) if transfers else piece
    # The empty sum makes a rank pass back the gradients of the pieces that it never used.
    return tuner.merge_states(outputs, lses)[0] + piece[:0].sum()


class _Passed(torch.autograd.Function):
    """Tells autograd that one piece has left and another has arrived."""

    @staticmethod
    def forward(_context: object, _left: Tensor, arrived: Tensor) -> Tensor:
        return arrived

    @staticmethod
    def backward(_context: object, of_arrived: Tensor) -> tuple[Tensor, None]:
        of_left = of_arrived.new_empty(of_arrived.shape)
        for transfer in _pass_on(of_arrived.contiguous(), of_left, -1):
            transfer.wait()
        return of_left, None


def _pass_on(leaving: Tensor, arriving: Tensor, direction: int) -> list[distributed.Work]:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    send = distributed.P2POp(distributed.isend, leaving, (rank + direction) % ranks)
    receive = distributed.P2POp(distributed.irecv, arriving, (rank - direction) % ranks)
    return distributed.batch_isend_irecv([send, receive])


def run_rank(rank: int, ranks: int, meeting_place: str) -> None:
    distributed.init_process_group("gloo", meeting_place, rank=rank, world_size=ranks)
    torch.manual_seed(0)  # every rank makes the whole sequence, to check its piece against
    whole = torch.randn(3, 2, 4, 200 * ranks, 64, requires_grad=True)
    for is_causal in (False, True):
        own = whole.chunk(ranks, dim=3)[rank]
        output = ring_attention(*own, is_causal=is_causal)
        dense = torch.nn.functional.scaled_dot_product_attention(
            *whole.double(), is_causal=is_causal
        )
        (gradient,) = torch.autograd.grad(output.sin().sum(), own)
        (dense_gradient,) = torch.autograd.grad(dense.sin().sum(), whole)
        for name, ours, exact in (
            ("output", output, dense),
            ("gradient", gradient, dense_gradient),
        ):
            error = (ours - exact.chunk(ranks, dim=-2)[rank]).detach().abs().max()
            distributed.all_reduce(error, distributed.ReduceOp.MAX)
            if rank == 0:
                print(f"{is_causal=}, {name}: largest difference from dense attention: {error:.1e}")
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=2)
    ranks = parser.parse_args().ranks
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (ranks, f"file://{folder}/meeting"), nprocs=ranks)


if __name__ == "__main__":
    main()
