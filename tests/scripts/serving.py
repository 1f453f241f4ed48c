"""An inference worker with no optimizer. The argument says how it is called."""

import asyncio
import sys
import threading

import torch
import toy
from torch.profiler import record_function


class Engine:
    served = 0

    def serve(self):
        Engine.served += 1
        with torch.inference_mode(), record_function(f"work {Engine.served}"):
            return torch.ones(4).sum()

    @staticmethod
    async def serve_async():
        await asyncio.sleep(0)
        return Engine().serve()


async def serve_forever():
    for _ in toy.iterations():
        assert await Engine.serve_async() == 4


def main():
    if sys.argv[1:] == ["async"]:
        asyncio.run(serve_forever())
    for _ in toy.iterations():
        if sys.argv[1:] == ["thread-per-request"]:
            thread = threading.Thread(target=Engine().serve)
            thread.start()
            thread.join()
        else:
            assert Engine().serve() == 4
    print("tracer", sys.gettrace())


if __name__ == "__main__":
    main()
