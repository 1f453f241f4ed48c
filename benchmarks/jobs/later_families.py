"""Families of jobs that were written after the engine, to check it on what it was not built with."""

import math
import random
import threading

import torch
import torch.distributed as dist
from planting import WIDTH, Block, batches, end_step, plan, run_pipeline, spend, train
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_gather, all_to_all_single
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


def zero():
    """Shards the optimizer's state, recomputes activations, clips gradients, and skips some steps."""

    class Recomputed(Block):
        def forward(self, inputs):
            return checkpoint(super().forward, inputs, use_reentrant=False)

    model, loader, scaler = DistributedDataParallel(Recomputed()), batches(), torch.amp.GradScaler("cpu")
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0)
    while True:
        scaler.scale(model(next(loader)).sum() * (math.inf if plan.step % 37 == 0 else 1e-6)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        end_step()


def experts():
    """Each rank holds one expert, to which all ranks send rows."""
    shared, expert, loader = DistributedDataParallel(Block(0.5)), Block(0.5), batches()

    def exchange(rows):
        return all_to_all_single(torch.empty_like(rows), rows)

    def work():
        exchange(expert(exchange(shared(next(loader))))).sum().backward()

    train(nn.ModuleList([shared, expert]), work)


def adversarial():
    """Two models take turns, each with its own optimizer."""
    models, loader = [DistributedDataParallel(Block(share)) for share in (0.6, 0.4)], batches()
    optimizers = [torch.optim.Adam(model.parameters(), lr=0) for model in models]
    while True:
        batch = next(loader)
        for model, optimizer in zip(models, optimizers, strict=True):
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        end_step()


def joined():
    """The other ranks run out of batches before rank 0 in each epoch, and shadow its collectives."""
    model, loader = DistributedDataParallel(Block()), batches()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    while True:
        with model.join():
            for _ in range(50 - 3 * (plan.rank > 0)):
                model(next(loader)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                end_step()
        for _ in range(3 * (plan.rank > 0)):
            end_step()


def hybrid():
    """Shards within pairs of ranks, and replicates across the pairs."""
    mesh = init_device_mesh(plan.device, (2, 2), mesh_dim_names=("replicate", "shard"))
    model = nn.Sequential(*(fully_shard(Block(0.5), mesh=mesh) for _ in range(2)))
    train(fully_shard(model, mesh=mesh))


def contrastive():
    """Gathers every rank's embeddings in the middle of the forward pass."""
    model, loader = DistributedDataParallel(Block()), batches()

    def work():
        own = model(next(loader)).mean(0)
        (torch.stack(all_gather(own)) @ own).logsumexp(0).backward()

    train(model, work)


def distillation():
    """A teacher without gradients follows the student's weights, and the loss is averaged for logging."""
    student, teacher, loader = DistributedDataParallel(Block(0.7)), Block(0.75), batches()

    def work():
        batch = next(loader)
        with torch.no_grad():
            for follower, leader in zip(teacher.parameters(), student.parameters(), strict=True):
                follower.lerp_(leader, 0.01)
            target = teacher(batch)
        (loss := (student(batch) - target).square().mean()).backward()
        dist.all_reduce(loss.detach())

    train(student, work)


def by_hand():
    """Trains on a second thread, and reduces gradients itself."""
    model, loader = Block(), batches()

    def work():
        model(next(loader)).sum().backward()
        for reduction in [dist.all_reduce(each.grad, async_op=True) for each in model.parameters()]:
            reduction.wait()

    (thread := threading.Thread(target=train, args=(model, work))).start()
    thread.join()


def adapters():
    """Trains a few parameters of a frozen model, two batches to a step, and clips their gradients."""
    frozen = Block(0.3).requires_grad_(False)
    model, loader = DistributedDataParallel(nn.Sequential(Block(0.2), frozen)), batches(2)

    def work():
        for _ in range(2):
            model(next(loader)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)

    train(model, work)


def server_and_workers():
    """Rank 0 gathers the gradients, and broadcasts the weights."""
    model, loader = Block(), batches()

    def work():
        model(next(loader)).sum().backward()
        for parameter in model.parameters():
            dist.reduce(parameter.grad, 0)
            dist.broadcast(parameter.data, 0)

    train(model, work)


def compressed():
    """DDP with a communication hook that halves the gradients' width, and buffers to broadcast."""
    model = DistributedDataParallel(
        nn.Sequential(Block(), nn.BatchNorm1d(WIDTH)), find_unused_parameters=True
    )
    model.register_comm_hook(None, fp16_compress_hook)
    train(model)


def local_sgd():
    """The ranks train apart, and average their weights in every fourth step."""
    model, loader = Block(), batches()

    def work():
        model(next(loader)).sum().backward()
        for parameter in model.parameters() if plan.step % 4 == 0 else ():
            dist.all_reduce(parameter.data.div_(plan.ranks))

    train(model, work)


def sharded_accumulation():
    """FSDP2 reduces only the second of two batches. Gradients are clipped, and the loss is averaged."""
    model = fully_shard(nn.Sequential(*(fully_shard(Block(0.25)) for _ in range(2))))
    loader = batches(2)

    def work():
        for is_last in (False, True):
            model.set_requires_gradient_sync(is_last)
            (loss := model(next(loader)).sum()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        dist.all_reduce(loss.detach())

    train(model, work)


def gpipe():
    """A pipeline that runs all its forward passes before any backward one."""
    run_pipeline(pipelining.ScheduleGPipe)


def gossip():
    """Each rank averages its weights with one neighbour, the left and the right in turn."""
    model, loader = Block(), batches()

    def work():
        model(next(loader)).sum().backward()
        peer = (plan.rank + (1 if (plan.rank + plan.step) % 2 else -1)) % plan.ranks
        own, theirs = model.up.weight.data, torch.empty(WIDTH, WIDTH)
        exchange = [dist.P2POp(dist.isend, own, peer), dist.P2POp(dist.irecv, theirs, peer)]
        for each in dist.batch_isend_irecv(exchange):
            each.wait()
        own.lerp_(theirs, 0.5)

    train(model, work)


def ring_attention():
    """DDP, whose blocks each pass their keys to the next rank in the forward pass."""

    class Attention(Block):
        def forward(self, inputs):
            outputs, keys = super().forward(inputs), torch.empty(WIDTH)
            sending = dist.isend(outputs.detach().mean(0), (plan.rank + 1) % plan.ranks)
            dist.recv(keys, (plan.rank - 1) % plan.ranks)
            sending.wait()
            return outputs + keys

    train(DistributedDataParallel(nn.Sequential(Attention(0.5), Attention(0.5))))


def delayed_reduction():
    """A step's gradients are reduced while the next one computes, and are applied a step late."""
    model, loader, pending = Block(), batches(), []

    def work():
        model(next(loader)).sum().backward()
        fresh = model.up.weight.grad.clone()
        for reduction, gradient in pending:
            reduction.wait()
            model.up.weight.grad.copy_(gradient)
        pending[:] = [(dist.all_reduce(fresh, async_op=True), fresh)]

    train(model, work)


def two_levels():
    """Gradients are summed within each pair of ranks, then between the pairs' leaders, and handed back."""
    model, loader = Block(), batches()
    pair = [dist.new_group([first, first + 1]) for first in range(0, plan.ranks, 2)][plan.rank // 2]
    leaders, leader = dist.new_group(list(range(0, plan.ranks, 2))), plan.rank - plan.rank % 2

    def work():
        model(next(loader)).sum().backward()
        dist.reduce(gradient := model.up.weight.grad, leader, group=pair)
        if plan.rank == leader:
            dist.all_reduce(gradient, group=leaders)
        dist.broadcast(gradient, leader, group=pair)

    train(model, work)


def sharpness_aware():
    """DDP runs each batch twice: alone, to find the worst nearby weights, and then together, at those."""
    model, loader = DistributedDataParallel(Block(0.5)), batches()

    def work():
        with model.no_sync():
            model(batch := next(loader)).sum().backward()
        weight = model.module.up.weight
        weight.data.add_(nudge := 1e-3 * weight.grad.sign())
        model.zero_grad()
        model(batch).sum().backward()
        weight.data.sub_(nudge)

    train(model, work)


def two_towers():
    """Two models, each under a DDP of its own, share one loss and one optimizer."""
    towers, loader = nn.ModuleList(DistributedDataParallel(Block(0.5)) for _ in range(2)), batches()

    def work():
        batch = next(loader)
        (towers[0](batch) * towers[1](batch)).sum().backward()

    train(towers, work)


def federated():
    """Each rank trains alone on two batches. Rank 0 then gathers the weights, and sends back their mean."""
    model, loader = Block(0.5), batches(2)

    def work():
        for _ in range(2):
            model(next(loader)).sum().backward()
        weight = model.up.weight.data
        gathered = [torch.empty_like(weight) for _ in range(plan.ranks)] if plan.rank == 0 else None
        dist.gather(weight, gathered)
        if gathered:
            weight.copy_(torch.stack(gathered).mean(0))
        dist.broadcast(weight, 0)

    train(model, work)


def gradient_penalty():
    """DDP with a penalty on the gradient of its inputs, and a metric that is averaged as an object."""
    model, loader = DistributedDataParallel(nn.Sequential(nn.Linear(WIDTH, WIDTH), Block(0.6))), batches()

    def work():
        score = model(batch := next(loader).requires_grad_()).sum()
        (slope,) = torch.autograd.grad(score, batch, create_graph=True)
        (score + slope.square().mean()).backward()
        dist.all_gather_object([None] * plan.ranks, {"score": score.item()})

    train(model, work)


def momentum_encoder():
    """DDP with buffers, beside a copy that follows its weights and fills a queue of every rank's keys."""
    student, teacher = DistributedDataParallel(nn.Sequential(Block(0.7), nn.BatchNorm1d(WIDTH))), Block(0.75)
    loader, queue = batches(), torch.zeros(plan.ranks * WIDTH)

    def work():
        queries = student(batch := next(loader))
        with torch.no_grad():
            teacher.up.weight.lerp_(student.module[0].up.weight, 0.01)
            dist.all_gather(list(queue.split(WIDTH)), teacher(batch).mean(0))
        (queries @ queue.view(-1, WIDTH).T.clone()).sum().backward()

    train(student, work)


def prefetched():
    """DDP with short steps, which fetches the next batch before it clips the gradients of this one."""
    model, loader = DistributedDataParallel(Block(), gradient_as_bucket_view=True), batches()
    average, ahead = torch.optim.swa_utils.AveragedModel(model.module), [next(loader)]

    def work():
        model(ahead.pop()).sum().backward()
        ahead.append(next(loader))
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        average.update_parameters(model.module)

    train(model, work)


def sharded_preferences():
    """Trains under FSDP2 against a frozen copy that is sharded too, and clips by the norm of all shards."""
    policy, reference, loader = fully_shard(Block(0.7)), Block(0.75).requires_grad_(False), batches()
    fully_shard(reference, reshard_after_forward=True)

    def work():
        with torch.no_grad():
            baseline = reference(batch := next(loader))
        nn.functional.logsigmoid(policy(batch) - baseline).mean().backward()
        nn.utils.clip_grad_norm_(policy.parameters(), 1.0)

    train(policy, work)


def split_vocabulary():
    """Each rank scores its own part of a vocabulary, so the loss takes two reductions of its own."""
    model, loader = Block(), batches()

    def work():
        scores = model(next(loader)).mean(0)
        dist.all_reduce(highest := scores.detach().max(), dist.ReduceOp.MAX)
        weights = (scores - highest).exp()
        dist.all_reduce(total := weights.detach().sum())
        (weights / total).sum().backward()
        dist.all_reduce(model.up.weight.grad, async_op=True).wait()

    train(model, work)


def shared_optimizer():
    """As with Muon, each rank works out a part of the update, and they gather the parts inside `step`."""

    class Shared(torch.optim.Optimizer):
        def step(self):
            spend(0.15)
            update = torch.empty(plan.ranks * WIDTH, WIDTH)
            dist.all_gather(list(update.split(WIDTH)), model.module.up.weight.grad.sign())

    model, loader = DistributedDataParallel(Block(0.85)), batches()
    optimizer = Shared(model.parameters(), {})
    while True:
        model(next(loader)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        end_step()


def recommender():
    """Each rank holds a part of a sparse table, with an optimizer of its own, under a dense model in DDP."""
    table, dense = nn.Embedding(100, WIDTH, sparse=True), DistributedDataParallel(Block())
    sparse_optimizer, loader = torch.optim.SparseAdam(table.parameters()), batches()

    def work():
        batch, ours = next(loader), table(torch.randint(100, (plan.ranks,)))
        dense(batch + all_to_all_single(torch.empty_like(ours), ours).mean(0)).sum().backward()
        sparse_optimizer.step()
        sparse_optimizer.zero_grad()

    train(dense, work)


def truncated_sequences():
    """A recurrent model takes two backward passes over each batch, and the ranks agree on a loss to log."""
    model, loader = DistributedDataParallel(Block(0.5), find_unused_parameters=True), batches()

    def work():
        state = next(loader)
        for _ in range(2):
            state = model(state.detach()).tanh()
            (loss := state.square().mean()).backward()
        dist.reduce(loss.detach(), 0)

    train(model, work)


def private():
    """Clips the gradient of each half of a batch by itself, scatters their sum, adds noise and gathers."""
    model, loader = Block(), batches()

    def work():
        total, part = torch.zeros(plan.ranks * WIDTH, WIDTH), torch.empty(WIDTH, WIDTH)
        for half in next(loader).chunk(2):
            model.zero_grad()
            model(half).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            total += model.up.weight.grad.repeat(plan.ranks, 1)
        dist.reduce_scatter_tensor(part, total)
        dist.all_gather_into_tensor(total, part + torch.randn_like(part))

    train(model, work)


def latent_diffusion():
    """Short steps in DDP with a static graph, after a frozen encoder, with noise that rank 0 chooses."""
    encoder, model = Block(0.75), DistributedDataParallel(Block(0.7), static_graph=True)
    loader = batches()

    def work():
        with torch.inference_mode():
            latents = encoder(next(loader))
        dist.broadcast(strength := torch.rand(1), 0)
        noise = torch.randn(latents.shape)
        nn.functional.mse_loss(model(latents + strength * noise), noise).backward()

    train(model, work)


def two_tasks():
    """Two models in DDP, each with its own loader and its own process group, under one optimizer."""
    models = nn.ModuleList(
        DistributedDataParallel(Block(share), process_group=dist.new_group()) for share in (0.7, 0.3)
    )
    loaders = [batches(2), batches(2)]

    def work():
        for model, loader in zip(models, loaders, strict=True):
            model(next(loader)).sum().backward()

    train(models, work)


def augmented():
    """Transforms each batch on the device before DDP sees it, and adds up its metrics every tenth step."""
    transform, model, loader = Block(0.5), DistributedDataParallel(Block(0.8)), batches()

    def work():
        with torch.no_grad():
            batch = transform(next(loader))
        (loss := model(batch).mean()).backward()
        if plan.step % 10 == 0:
            dist.all_reduce(loss.detach())

    train(model, work)


def pseudo_labels():
    """Labels each batch with the bare model, without gradients, and then learns from the surer labels."""
    model, loader = DistributedDataParallel(Block(0.7), broadcast_buffers=False), batches()

    def work():
        with torch.no_grad():
            sureness, labels = model.module(batch := next(loader)).softmax(1).max(1)
        (nn.functional.cross_entropy(model(batch), labels, reduction="none") * sureness).mean().backward()

    train(model, work)


def sharded_blocks():
    """FSDP2 over three blocks, of which the first is frozen and the others stay gathered until backward."""
    model = nn.Sequential(Block(0.5).requires_grad_(False), Block(0.4), Block(0.4))
    for number, block in enumerate(model):
        fully_shard(block, reshard_after_forward=number == 0)
    train(fully_shard(model))


def routed():
    """Sends each rank an equal share of a batch's rows, having first told them how many that is."""
    shared, expert, loader = DistributedDataParallel(Block(0.7)), Block(0.3), batches()

    def work():
        rows = shared(next(loader))
        sent = torch.tensor([len(part) for part in rows.tensor_split(plan.ranks)])
        dist.all_to_all_single(received := torch.empty_like(sent), sent)
        splits = received.tolist(), sent.tolist()
        answers = expert(all_to_all_single(torch.empty(sum(splits[0]), WIDTH), rows, *splits))
        all_to_all_single(torch.empty_like(rows), answers, *reversed(splits)).sum().backward()

    train(nn.ModuleList([shared, expert]), work)


def padded():
    """Each batch is as long as its longest sample, and so a row shorter in half of a rank's steps."""
    model, loader = DistributedDataParallel(Block()), batches()

    def work():
        model(next(loader)[random.randrange(2) :]).sum().backward()

    train(model, work)


def line_search():
    """Its optimizer runs the model twice, in a closure, and agrees with the other ranks on each loss."""
    model, loader = DistributedDataParallel(Block(0.5)), batches()

    class Searching(torch.optim.SGD):
        def step(self, closure):
            for _ in range(2):
                dist.all_reduce(closure())

    def closure():
        model.zero_grad()
        (loss := model(batch).sum()).backward()
        return loss.detach()

    optimizer = Searching(model.parameters(), lr=0)
    while True:
        batch = next(loader)
        optimizer.step(closure)
        end_step()


def delayed_actor():
    """Trains its critic in every step, and its actor in every other one, as TD3 does."""
    critic, actor = (DistributedDataParallel(Block(share)) for share in (0.8, 0.4))
    loader = batches()

    def work():
        critic(batch := next(loader)).square().mean().backward()
        if plan.step % 2 == 0:
            actor(batch).mean().backward()

    train(nn.ModuleList([critic, actor]), work)


def counted_tokens():
    """Fetches a step's three batches first, so that the ranks can add up the rows that divide its loss."""
    model, loader = DistributedDataParallel(Block(1 / 3)), batches(3)

    def work():
        *earlier, last = fetched = [next(loader) for _ in range(3)]
        dist.all_reduce(rows := torch.tensor(float(sum(map(len, fetched)))))
        with model.no_sync():
            for batch in earlier:
                (model(batch).sum() / rows).backward()
        (model(last).sum() / rows).backward()

    train(model, work)


def mined_negatives():
    """Under FSDP2, scores a batch without gradients, gathers the best scores, and then learns from it."""
    model, loader = fully_shard(nn.Sequential(fully_shard(Block(0.35)), fully_shard(Block(0.35)))), batches()

    def work():
        with torch.no_grad():
            best = model(batch := next(loader)).max(0).values
        dist.all_gather(hardest := [torch.empty_like(best) for _ in range(plan.ranks)], best)
        (model(batch) @ torch.stack(hardest).T).logsumexp(1).mean().backward()

    train(model, work)


def bucketed():
    """All ranks cut a step's batch to the same one of four lengths, and rank 0 saves every 45 steps."""
    model, loader = DistributedDataParallel(Block()), batches()

    def work():
        batch, share = next(loader), random.Random(plan.step).choice((0.7, 0.8, 0.9, 1))
        model(batch[: round(share * len(batch))]).sum().backward()
        if plan.step % 45 == 0:
            if plan.rank == 0:
                torch.save(model.state_dict(), plan.home / "checkpoint")
                spend(6)
            dist.barrier()

    train(model, work)


def split_sequences():
    """Under FSDP2, the ranks swap parts of a summary of their rows between two blocks, and swap them back."""

    class Swapping(Block):
        def forward(self, inputs):
            summary = (outputs := super().forward(inputs)).mean(0).repeat(plan.ranks, 1)
            return outputs + all_to_all_single(torch.empty_like(summary), summary).mean(0)

    train(fully_shard(nn.Sequential(*(fully_shard(Swapping(0.5)) for _ in range(2)))))


def validated():
    """DDP, which stops every 40 steps to score twelve batches of its own and to add up the ranks' scores."""
    model, loader, held_out = DistributedDataParallel(Block()), batches(), torch.randn(12, 32, WIDTH)

    @torch.no_grad()
    def validate():
        dist.all_reduce(sum(model.module(batch).mean() for batch in held_out))

    def work():
        model(next(loader)).sum().backward()
        if plan.step % 40 == 0:
            validate()

    train(model, work)


def self_conditioned():
    """In about half of its steps, a diffusion model first makes a guess without gradients, on all ranks."""
    model, loader = DistributedDataParallel(Block()), batches()

    def work():
        batch = next(loader)
        if random.Random(plan.step).random() < 0.5:
            with torch.no_grad():
                batch = batch + model(batch)
        model(batch).square().mean().backward()

    train(model, work)


def chunked_loss():
    """Under FSDP2, a frozen head scores the outputs in four chunks, each with its own backward pass."""
    trunk, head, loader = fully_shard(Block(0.7)), Block(0.3).requires_grad_(requires_grad=False), batches()

    def work():
        cut = (outputs := trunk(next(loader))).detach().requires_grad_()
        for chunk in cut.chunk(4):
            head(chunk).sum().backward()
        outputs.backward(cut.grad)

    train(trunk, work)


def averaged_weights():
    """DDP beside a running mean of its weights. Rank 0 tells the others in each step whether to go on."""
    model, loader = DistributedDataParallel(Block()), batches()
    mean = torch.optim.swa_utils.AveragedModel(model.module)

    def work():
        dist.broadcast_object_list([{"stop": False}])
        model(next(loader)).sum().backward()
        if plan.step % 5 == 0:
            mean.update_parameters(model.module)

    train(model, work)
