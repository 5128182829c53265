"""Every call of torch.distributed, on three ranks or more. DEVICE=cuda puts the tensors there."""

import gc
import itertools
import os
import signal
import subprocess
import threading
import time
import warnings
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from checks import raises, run_checks
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import init_device_mesh

warnings.simplefilter("ignore", FutureWarning)  # the older names are tested too
dist.init_process_group(os.environ.get("BACKEND", "tutti"), timeout=timedelta(seconds=60))
torch.set_default_device(DEVICE := os.environ.get("DEVICE", "cpu"))
rank, size = dist.get_rank(), dist.get_world_size()
ranks, after, before = range(size), (rank + 1) % size, (rank - 1) % size

INTEGERS = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64]
LAYOUTS = [
    lambda tensor: tensor.clone(),
    lambda tensor: tensor.t().contiguous().t(),
    lambda tensor: tensor.repeat_interleave(2, dim=1)[:, ::2],
    lambda tensor: torch.cat([tensor, tensor])[len(tensor) :],
    lambda tensor: torch._neg_view(-tensor),
]


def block(source, destination=0, rows=2):
    return torch.arange(rows * 3.0).view(rows, 3) + 100 * source + 10 * destination


def blank(rows=2):
    return torch.full((rows, 3), -1.0)


def same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def run_collectives(laid_out, call):
    root, summed = size - 1, sum(map(block, ranks))
    call(dist.all_reduce, tensor := laid_out(block(rank)))
    same(tensor, summed)
    call(dist.reduce, tensor := laid_out(block(rank)), root)
    same(tensor, summed if rank == root else block(rank))
    call(dist.broadcast, tensor := laid_out(block(rank)), root)
    same(tensor, block(root))

    call(dist.all_gather_into_tensor, output := laid_out(blank(2 * size)), laid_out(block(rank)))
    same(output, torch.cat([block(peer) for peer in ranks]))
    data = torch.cat([block(rank, peer) for peer in ranks])
    call(dist.reduce_scatter_tensor, output := laid_out(blank()), laid_out(data))
    same(output, sum(block(peer, rank) for peer in ranks))
    call(dist.all_to_all_single, output := laid_out(blank(2 * size)), laid_out(data))
    same(output, torch.cat([block(peer, rank) for peer in ranks]))

    # Rank r's block has r rows, so one is empty.
    call(dist.all_gather, outputs := [laid_out(blank(peer)) for peer in ranks], laid_out(block(rank, 0, rank)))
    same(outputs, [block(peer, 0, peer) for peer in ranks])
    call(dist.reduce_scatter, output := laid_out(blank(rank)), [laid_out(block(rank, peer, peer)) for peer in ranks])
    same(output, sum(block(peer, rank, rank) for peer in ranks))
    inputs, wanted = [block(rank, peer, peer) for peer in ranks], [block(peer, rank, rank) for peer in ranks]
    call(dist.all_to_all, outputs := [laid_out(blank(rank)) for _ in ranks], list(map(laid_out, inputs)))
    same(outputs, wanted)
    call(
        dist.all_to_all_single,
        output := laid_out(blank(rank * size)),
        laid_out(torch.cat(inputs)),
        [rank] * size,
        list(ranks),
    )
    same(output, torch.cat(wanted))

    call(
        dist.gather,
        laid_out(block(rank)),
        outputs := [laid_out(blank()) for _ in ranks] if rank == root else None,
        root,
    )
    if rank == root:
        same(outputs, [block(peer) for peer in ranks])
    inputs = [laid_out(block(root, peer)) for peer in ranks] if rank == root else None
    call(dist.scatter, output := laid_out(blank()), inputs, root)
    same(output, block(root, rank))
    call(dist.barrier)


def check_collectives_in_any_layout():
    calls = [
        lambda function, *arguments: function(*arguments),
        lambda function, *arguments: function(*arguments, async_op=True).wait(),
        lambda function, *arguments: function(*arguments, async_op=True).get_future().wait(),
    ]
    for shift, call in itertools.product(range(len(LAYOUTS)), calls):
        run_collectives(LAYOUTS[(rank + shift) % len(LAYOUTS)], call)
    dist.all_gather_into_tensor(output := blank(2 * size), torch.tensor(float(rank)).expand(2, 3))
    same(output[:, 0], torch.arange(float(size)).repeat_interleave(2))
    dist.broadcast(number := torch.tensor([rank + 1j]).conj().resolve_conj(), 1)
    same(number, torch.tensor([1 - 1j]))
    dist.all_reduce(parameter := torch.nn.Parameter(torch.ones(2, 3).t()))
    same(parameter.data, torch.full((3, 2), float(size)))
    with torch.inference_mode():
        dist.all_reduce(tensor := block(rank).t(), async_op=True).wait()
    same(tensor, sum(map(block, ranks)).t())
    dist.all_reduce(torch.empty(0))
    if hasattr(dist, "gather_single"):
        dist.gather_single(block(rank), output if rank == 0 else None, 0)
        assert rank or output.equal(torch.cat([block(peer) for peer in ranks]))


def check_shared_memory_between_input_and_output():
    for place in (rank, after):
        whole = torch.cat([block(rank)] * size)
        dist.all_gather_into_tensor(whole, whole.chunk(size)[place])
        same(whole, torch.cat([block(peer) for peer in ranks]))
        parts = [block(rank) for _ in ranks]
        dist.all_gather(parts, parts[place])
        same(parts, [block(peer) for peer in ranks])
        whole = torch.cat([block(rank, peer) for peer in ranks])
        dist.reduce_scatter_tensor(output := whole.chunk(size)[place], whole)
        same(output, sum(block(peer, rank) for peer in ranks))
    parts = [block(rank, peer) for peer in ranks]
    dist.all_to_all_single(whole := torch.cat(parts), whole)
    dist.all_to_all(parts, parts)
    same([whole, torch.cat(parts)], [torch.cat([block(peer, rank) for peer in ranks])] * 2)


def check_dtypes_and_operators():
    inputs = torch.tensor([[1, 2, 4], [2, 2, 1], *[[1, 1, 1]] * (size - 2)], dtype=torch.float64)
    wanted = {ReduceOp.SUM: inputs.sum(0), ReduceOp.PRODUCT: inputs.prod(0), ReduceOp.AVG: inputs.mean(0)}
    wanted |= {ReduceOp.MIN: inputs.amin(0), ReduceOp.MAX: inputs.amax(0)}
    for dtype, (op, result) in itertools.product(INTEGERS + FLOATS, wanted.items()):
        dist.all_reduce(tensor := inputs[rank].clone().to(dtype), op)
        same(tensor.double(), result.to(dtype).double())
    for dtype, op in itertools.product([torch.complex64, torch.complex128], [ReduceOp.SUM, ReduceOp.AVG]):
        dist.all_reduce(tensor := (inputs[rank] * (1 + 2j)).to(dtype), op)
        torch.testing.assert_close(tensor, (wanted[op] * (1 + 2j)).to(dtype))
    for op, result in ((ReduceOp.BAND, [0, 0, 0]), (ReduceOp.BOR, [3, 3, 5])):
        dist.all_reduce(tensor := inputs[rank].int(), op)
        assert tensor.tolist() == result
    dist.all_reduce(tensor := torch.tensor(3 << rank), ReduceOp.BXOR)
    assert tensor == 1 + (1 << size)
    for op, some in ((ReduceOp.SUM, 1), (ReduceOp.MAX, 1), (ReduceOp.PRODUCT, 0), (ReduceOp.MIN, 0)):
        dist.all_reduce(tensor := torch.tensor([True, rank == 1, False]), op)
        assert tensor.view(torch.uint8).tolist() == [1, some, 0]
    for factor in (rank + 0.5, torch.tensor([rank + 0.5])):
        dist.all_reduce(tensor := torch.full((2,), 2.0), dist._make_nccl_premul_sum(factor))
        assert tensor.tolist() == [size * size] * 2
    dist.broadcast(tensor := torch.tensor([float(rank)]).to(torch.float8_e4m3fnuz), 1)
    assert tensor.float() == 1

    dense = torch.eye(size)[rank].outer(torch.ones(2)) + torch.eye(size)[0].outer(torch.ones(2))
    dist.all_reduce(sparse := (dense * (rank != 1)).to_sparse(1))
    same(sparse.to_dense()[:, 0], torch.tensor([size, 0.0] + [1.0] * (size - 2)))


def check_objects():
    dist.all_gather_object(objects := [None] * size, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * peer} for peer in ranks]
    dist.broadcast_object_list(objects := [rank, str(rank)], 1)
    assert objects == [1, "1"]
    dist.gather_object(rank, objects := [None] * size if rank == 0 else None)
    dist.scatter_object_list(mine := [None], objects)
    assert mine == [rank]
    if rank == 0:
        dist.send_object_list([{1, 2}], 1)
    if rank == 1:
        assert dist.recv_object_list(mine, 0) == 0 and mine == [{1, 2}]


def check_coalesced_forms():
    dist.all_reduce_coalesced(tensors := [block(rank), block(rank, 1).t()], async_op=True).wait()
    same(tensors, [sum(map(block, ranks)), sum(block(peer, 1) for peer in ranks).t()])
    dist.all_gather_coalesced(outputs := [[blank(), blank(1)] for _ in ranks], [block(rank), block(rank, 1, 1)])
    same(outputs, [[block(peer), block(peer, 1, 1)] for peer in ranks])
    for device in (None, torch.device(DEVICE)):
        wholes, parts = [blank(2 * size), blank(2 * size)], [block(rank), block(rank, 1)]
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for whole, part in zip(wholes, parts, strict=True):
                dist.all_gather_into_tensor(whole, part)
        manager.wait()
        with dist._coalescing_manager(device=device):
            for whole, part in zip(wholes, parts, strict=True):
                dist.reduce_scatter_tensor(part, whole)
        same(parts, [size * block(rank), size * block(rank, 1)])


def check_short_forms_of_a_groups_methods():
    group, blocks, timeout = dist.group.WORLD, [block(peer) for peer in ranks], timedelta(seconds=60)
    group.allreduce(tensor := block(rank), op=ReduceOp.MAX, timeout=timeout).wait()
    same(tensor, blocks[-1])
    group.reduce(tensor := block(rank), 1, ReduceOp.MIN).wait()
    same(tensor, block(0 if rank == 1 else rank))
    group.broadcast(tensor := block(rank), root=1).wait()
    same(tensor, block(1))
    group.allgather(outputs := [blank() for _ in ranks], block(rank), timeout).wait()
    same(outputs, blocks)
    group.gather(outputs := [blank() for _ in ranks if rank == 1], block(rank), 1).wait()
    same(outputs, blocks if rank == 1 else [])
    group.scatter(tensor := blank(), blocks if rank == 1 else [], 1).wait()
    same(tensor, block(rank))
    group.reduce_scatter(tensor := blank(), [block(rank, peer) for peer in ranks], ReduceOp.MAX).wait()
    same(tensor, block(size - 1, rank))
    group.alltoall_base(tensor := blank(2 * size), torch.cat(blocks), [], [], timeout).wait()
    same(tensor, torch.cat([block(rank)] * size))
    group.barrier(timeout=timeout).wait()


def check_messages():
    for laid_out in LAYOUTS:
        first, second = laid_out(blank(50000)), laid_out(blank())
        operations = [
            dist.P2POp(dist.isend, laid_out(block(rank, tag, rows)), after, tag=tag)
            for tag, rows in ((1, 50000), (2, 2))
        ]
        operations += [dist.P2POp(dist.irecv, second, before, tag=2), dist.P2POp(dist.irecv, first, before, tag=1)]
        for work in dist.batch_isend_irecv(operations):
            work.wait()
        same([first, second], [block(before, 1, 50000), block(before, 2)])
    if rank:
        dist.send(block(rank), 0, tag=5)
        dist.send(block(rank), 0, tag=6)
    else:
        tensors = [blank() for _ in range(1, size)]
        sources = [dist.recv(tensor, tag=5) for tensor in tensors]
        assert sorted(sources) == list(range(1, size))
        same(tensors, list(map(block, sources)))
        for peer in range(1, size):
            with raises(dist.DistBackendError, f"rank {peer} sent 24 bytes"):
                dist.recv(blank(1 if peer == 1 else 3), peer, tag=6)


def check_groups_and_meshes():
    group = dist.new_group([0, size - 1], group_desc="ends")
    if rank in (0, size - 1):
        assert (group.group_desc, dist.get_backend(group)) == ("ends", dist.get_backend())
        dist.broadcast(tensor := block(rank), size - 1, group)
        same(tensor, block(size - 1))
        dist.destroy_process_group(group)
    mesh = init_device_mesh(DEVICE, (1, size), mesh_dim_names=("alone", "all"))
    for name, wanted in (("alone", block(rank)), ("all", sum(map(block, ranks)))):
        dist.all_reduce(tensor := block(rank), group=mesh.get_group(name))
        same(tensor, wanted)


def check_refusals():
    backend = dist.group.WORLD._get_backend(torch.device("cpu"))
    for pattern, call in [
        ("cannot reduce torch.float32 with BAND", lambda: dist.all_reduce(blank(), ReduceOp.BAND)),
        ("cannot reduce torch.bool with AVG", lambda: dist.all_reduce(blank().bool(), ReduceOp.AVG)),
        ("output is expanded", lambda: dist.all_reduce(torch.zeros(1).expand(3))),
        ("is torch.sparse_coo", lambda: backend.broadcast([blank().to_sparse()], 0)),
        ("not on meta", lambda: backend.allreduce([torch.zeros(1, device="meta")])),
        ("one tensor for each rank in a call, not 2", lambda: dist.group.WORLD.allreduce([blank(), blank()])),
        ("part of the output has 3 elements", lambda: dist.all_gather([blank(1) for _ in ranks], blank())),
        ("output has 6 elements, but must have", lambda: dist.all_gather_into_tensor(blank(), blank())),
        ("input has 6 elements, but must have", lambda: dist.reduce_scatter_tensor(blank(), blank())),
        ("one dtype", lambda: dist.all_gather_into_tensor(blank(2 * size).int(), blank())),
        ("list has 1 tensors", lambda: dist.all_gather([blank()], blank())),
        ("cannot share equally", lambda: dist.all_to_all_single(blank(size + 1), blank(size + 1))),
        ("add up to its 2 rows", lambda: dist.all_to_all_single(blank(), blank(), [1] * size, [1] * size)),
        ("tag is -1", lambda: dist.isend(blank(), after, tag=-1)),
        ("root is 99", lambda: dist.broadcast(blank(), group_src=99)),
    ]:
        with raises(ValueError, pattern):
            call()


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def check_work_completes_by_itself():
    large, strided, called = torch.ones(1 << 22), torch.ones(4, 2).t(), threading.Event()
    works = [dist.all_reduce(tensor, async_op=True) for tensor in (large, strided)]
    eventually(lambda: (large == size).all() and (strided == size).all())  # with no call to Tutti
    eventually(lambda: all(work.is_completed() for work in works))
    dist.all_reduce(large, async_op=True).get_future().then(lambda _: called.set())
    assert called.wait(20)

    def reduce_again(future):  # as PowerSGD's hook does
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    assert dist.all_reduce(large, async_op=True).get_future().then(reduce_again).wait()[0] == size**4


def check_a_callback_may_wait_for_a_later_future():
    called = threading.Semaphore(0)
    if rank:
        dist.recv(torch.zeros(1), 0)
    futures = [dist.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(4)]
    for future in futures:
        future.then(lambda _: (futures[-1].wait(), called.release()))
    for peer in range(1, size) if rank == 0 else ():  # so its futures were pending when they got their callbacks
        dist.send(torch.zeros(1), peer)
    assert all(called.acquire(timeout=20) for _ in futures)


def check_tensors_live_until_their_work_is_complete():
    if rank:
        dist.recv(torch.zeros(1), 0)
        dist.all_reduce(tensor := torch.ones(1 << 20))
        assert (tensor == size).all()
    else:
        reference = weakref.ref(tensor := torch.ones(1 << 20))
        assert not dist.all_reduce(tensor, async_op=True).is_completed()
        del tensor
        gc.collect()
        assert reference() is not None
        for peer in range(1, size):
            dist.send(torch.zeros(1), peer)
    dist.barrier()
    dist.barrier()
    assert rank or reference() is None


def check_waits_release_the_gil_and_take_ctrl_c():
    if rank == 0:
        work = dist.irecv(tensor := torch.zeros(1), 1)
        with raises(dist.DistBackendError, "still pending"):
            work.wait(timedelta(milliseconds=10))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for wait in (work.wait, dist.barrier):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            with raises(KeyboardInterrupt, ""):
                wait()
        for peer in range(1, size):
            dist.send(torch.zeros(1), peer)
        assert work.wait() and tensor == 7
    else:
        dist.recv(torch.zeros(1), 0)
        dist.barrier()
    if rank == 1:
        dist.send(torch.tensor([7.0]), 0)


def failing_group(name):
    group = dist.new_group(group_desc=name)
    dist.barrier()
    return group


def check_diagnoses():
    group = failing_group("gradients")
    work = dist.all_reduce(torch.zeros(1 + (rank == 1)), group=group, async_op=True)
    with raises(RuntimeError, "DistBackendError.*rank 1"):
        work.get_future().wait()
    with raises(dist.DistBackendError, "gradients"):
        work.wait()
    assert work.is_completed() and not work.is_success()

    group = failing_group("late")
    group.set_timeout(timedelta(seconds=0.3))
    if rank != 1:
        with raises(dist.DistBackendError, "rank 1"):
            dist.barrier(group)

    group = failing_group("aborted")
    if rank == 1:
        dist.distributed_c10d._abort_process_group(group)
    with raises(dist.DistBackendError, "closed" if rank == 1 else "rank 1.*aborted"):
        group.allreduce([torch.zeros(1)]).wait()


def check_monitored_barrier():
    group = failing_group("monitored")
    # Older versions of torch let only Gloo through their function.
    barrier = dist.monitored_barrier if torch.__version__ >= "2.14" else type(group).monitored_barrier
    barrier(group, timedelta(seconds=20))
    if rank != 1:
        with raises(dist.DistBackendError, "Rank 1 failed to pass monitoredBarrier"):
            barrier(group, timedelta(seconds=20 if rank else 0.2), wait_all_ranks=True)
    dist.barrier()


def check_an_early_abort_fails_no_other_ranks_new_group():
    for _ in range(20):
        group = dist.new_group()
        if rank == 0:
            dist.distributed_c10d._abort_process_group(group)
        else:
            with raises(dist.DistBackendError, "rank 0.*aborted"):
                group.allreduce([torch.zeros(1)]).wait()
    dist.barrier()


def check_status_shows_the_names():
    failing_group("experts")
    if rank == 0:
        assert (
            "experts ("
            in subprocess.run(["tutti", "status", "--json", str(os.getpid())], capture_output=True, text=True).stdout
        )
    dist.barrier()


run_checks(globals())
dist.destroy_process_group()
