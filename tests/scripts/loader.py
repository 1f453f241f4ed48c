"""Starts new DataLoader workers, by the method that the argument names, all the time."""

import sys

import torch
import toy


def main():
    data = torch.utils.data.TensorDataset(torch.arange(4))
    loader = torch.utils.data.DataLoader(
        data, num_workers=int(sys.argv[2]), multiprocessing_context=sys.argv[1]
    )
    epochs = 0

    def epoch(_):
        nonlocal epochs
        if job.steps % int(sys.argv[3]) == 0:
            assert [int(batch[0]) for batch in loader] == [0, 1, 2, 3]
            epochs += 1
            print(f"epoch {epochs};")

    job = toy.Toy()
    toy.train(job, epoch)


if sys.argv[4:] == ["start-at-top"]:
    import gpuprof_agent

    gpuprof_agent.start()
if __name__ == "__main__":
    main()
