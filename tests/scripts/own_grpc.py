"""Uses asyncio, DEBUG logging and grpcio itself, the last also in a forked child."""

import asyncio
import logging
import os
import sys

import grpc
import toy

logging.basicConfig(level=logging.DEBUG, format="logged by %(threadName)s")


def ask_daemon():
    with grpc.insecure_channel(f"unix:{sys.argv[1]}") as channel:
        channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=60)


def use_grpc_in_child():
    pid = os.fork()
    if pid == 0:
        ask_daemon()
        os._exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 7


async def main():
    job = toy.Toy()
    job.step()
    use_grpc_in_child()
    for _ in toy.iterations():
        job.step()
        await asyncio.to_thread(ask_daemon)
        assert len(asyncio.all_tasks()) == 1
    print(f"ended after {job.steps} steps with {job.result()};")


asyncio.run(main())
