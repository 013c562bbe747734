"""One rank's part of a model and its optimizer, in one layout: built, loaded, and run over rows."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func

from megatron_ara.data.packing import Row
from megatron_ara.engine.adapters import is_adapter, starting_value
from megatron_ara.engine.batch import MicroBatch, micro_batches
from megatron_ara.engine.checkpoint import Checkpoint
from megatron_ara.engine.conversion import EMBEDDING, OUTPUT, open_weights
from megatron_ara.engine.gathering import gather_before_use
from megatron_ara.engine.groups import parallel_groups
from megatron_ara.engine.job import Job, Phase, Trainable
from megatron_ara.engine.learner import restore
from megatron_ara.engine.lora import quantize_layers
from megatron_ara.engine.model import Model, transformer_config
from megatron_ara.engine.optimizer import ShardedAdam
from megatron_ara.engine.slots import Slot
from megatron_ara.engine.tally import Tally
from megatron_ara.engine.tensors import TensorReader
from megatron_ara.engine.utilisation import flops_per_token
from megatron_ara.engine.world import World


@dataclass
class Trainer:
    job: Job
    phase: Phase
    world: World
    chunks: list[DistributedDataParallel]
    optimizer: ShardedAdam
    share: slice

    def gradients(self, rows: list[Row]) -> Tally:
        self.optimizer.zero_gradients()
        return self._run(rows, training=True)

    @torch.no_grad()
    def evaluate(self, rows: list[Row]) -> Tally:
        return self._run(rows, training=False)

    def flops_per_token(self, rows: list[Row]) -> float:
        sizes = [(weight.numel(), weight.requires_grad) for chunk in self.chunks for weight in chunk.parameters()]
        trained = sum(size for size, learns in sizes if learns) / sum(size for size, _ in sizes)
        return flops_per_token(self.phase.architecture, rows, trained)

    def _run(self, rows: list[Row], training: bool) -> Tally:
        objective, layout, device = self.job.objective, self.phase.layout, self.world.device
        context_rank = parallel_state.get_context_parallel_rank()
        batches = micro_batches(rows, layout, context_rank, device, self.phase.micro_batch_tokens)
        sums = torch.zeros(len(objective.sources), len(objective.measures) + 1, dtype=torch.float64, device=device)

        def loss(batch: MicroBatch, log_probs: torch.Tensor) -> tuple[torch.Tensor, int, None]:
            total, counted = log_probs[:0].sum(), 0  # tied to the graph even with no rows
            for row, own in zip(batch.rows, log_probs.split([row.tokens for row in batch.rows]), strict=True):
                measures, count = objective.score(row, own)
                total, counted = total + measures[0], counted + count
                line = sums[objective.sources.index(row.source)]
                line[:-1] += measures.detach()
                line[-1] += count
            return total, counted if context_rank == 0 else 0, None  # Megatron sums counts over context ranks

        def forward(upcoming: Iterator[MicroBatch], chunk: Model) -> tuple[torch.Tensor, Callable[..., object]]:
            batch = next(upcoming)
            return chunk(batch, objective.sums_log_probs), partial(loss, batch)

        for chunk in self.chunks:
            chunk.train(training)
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(batches) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=len(batches),
            seq_length=batches[0].documents.offsets[-1],
            micro_batch_size=1,  # its rows lie end to end
            forward_only=not training,
        )
        if context_rank or parallel_state.get_tensor_model_parallel_rank():
            sums.zero_()  # they scored the same rows
        dist.all_reduce(sums)
        return Tally(objective.measures, dict(zip(objective.sources, sums.tolist(), strict=True)))


@contextmanager
def build_trainer(job: Job, phase: Phase, world: World, checkpoint: Checkpoint | None) -> Iterator[Trainer]:
    with parallel_groups(phase.layout), torch.enable_grad():
        trainer = _loaded_trainer(job, phase, world, checkpoint)
        yield trainer
    vars(trainer).clear()  # the caller's name for it outlives this block
    gc.collect()  # Megatron's buffers lie in reference cycles, and whatever comes next needs their memory


def _loaded_trainer(job: Job, phase: Phase, world: World, checkpoint: Checkpoint | None) -> Trainer:
    chunks = build_chunks(phase, world.device)
    for chunk in chunks:  # one step may take longer than a hang
        chunk.register_forward_hook(world.pulse.beat)
    slots = [slot for chunk in chunks for slot in chunk.module.slots()]
    optimizer = ShardedAdam(chunks, slots, job.settings.optimizer, phase.trainable.rows)
    world.together(partial(_load, job, phase, slots, optimizer, checkpoint))
    optimizer.publish_masters()
    for chunk in chunks if phase.trainable.lora and phase.trainable.lora.nf4 else ():
        quantize_layers(chunk.module, phase.architecture)
    replicas = parallel_state.get_data_parallel_group()
    return Trainer(job, phase, world, chunks, optimizer, slice(replicas.rank(), None, replicas.size()))


def build_chunks(phase: Phase, device: torch.device) -> list[DistributedDataParallel]:
    layout = phase.layout
    config = transformer_config(phase.architecture, layout, phase.numerics)
    overlap = parallel_state.get_data_parallel_world_size(with_context_parallel=True) > 1
    sharing = DistributedDataParallelConfig(
        use_distributed_optimizer=True,
        grad_reduce_in_fp32=True,
        overlap_grad_reduce=overlap,
        overlap_param_gather=overlap,
    )
    chunks = []
    for stage in range(layout.interleave) if layout.interleave > 1 else [None]:
        model = Model(config, phase.architecture, phase.numerics, phase.trainable.lora, stage).to(device)
        for slot in model.slots():
            # Megatron marks this while it initialises weights, which we skip; the gradient norm depends on it.
            vars(slot.parameter)["tensor_model_parallel"] = slot.fused.split is not None
            slot.parameter.requires_grad_(_trains(phase.trainable, slot.fused.key))
        chunks.append(DistributedDataParallel(config, sharing, model))
    config.finalize_model_grads_func = finalize_model_grads
    if overlap:
        for chunk in chunks:
            gather_before_use(chunk)
        config.no_sync_func = [chunk.no_sync for chunk in chunks] if len(chunks) > 1 else chunks[0].no_sync
    return chunks


def _trains(trainable: Trainable, key: str) -> bool:
    if key in (EMBEDDING, OUTPUT):
        return trainable.rows != []
    return trainable.layers == "all" or is_adapter(key)


@torch.no_grad()
def _load(job: Job, phase: Phase, slots: list[Slot], optimizer: ShardedAdam, checkpoint: Checkpoint | None) -> None:
    """Master weights always come from unrounded values: the checkpoint's where it has them, or else the base's."""
    saved = TensorReader(checkpoint.folder) if checkpoint else None
    shares = {share.slot.parameter: share for share in optimizer.shares}
    for own in shares.values():
        own.master.zero_()  # padding rows are stored nowhere
    unsaved = [slot for slot in slots if saved is None or slot.fused.key not in saved.shapes]
    if unsaved:
        base = open_weights(job.model, phase.architecture)
        for slot in unsaved:
            fused, layer = slot.fused, slot.layer
            values = slot.cut(starting_value(fused, layer) if is_adapter(fused.key) else fused.join(base, layer))
            slot.parameter.copy_(values)
            if share := shares.get(slot.parameter):
                share.master.copy_(values.view(-1).narrow(0, share.start, len(share.master)))
    if checkpoint and saved:
        restore(optimizer, phase, checkpoint, saved)
