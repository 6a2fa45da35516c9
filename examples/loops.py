"""One small model, trained in each of the usual ways: python -m examples.loops accelerate

Under torchrun, `ddp` and `accelerate` use all ranks.
"""

import sys
from contextlib import nullcontext

import torch
from torch import nn

import lowtide

MEMORY = "8MiB"


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 512), nn.GELU(), nn.Linear(512, 1))

    def forward(self, x, y):
        return nn.functional.mse_loss(self.layers(x).float(), y)


def plain(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    step = lowtide.train_step(model, memory=MEMORY)
    for x, y in batches:
        step(x, y)
        optimizer.step()
        optimizer.zero_grad()


def ddp(model, batches, accumulate=2):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group()
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    step = lowtide.train_step(model, memory=MEMORY)
    step.loss_scale = 1 / accumulate
    for number, (x, y) in enumerate(batches, 1):
        is_last = number % accumulate == 0
        with nullcontext() if is_last else model.no_sync():
            step(x, y)
        if is_last:
            optimizer.step()
            optimizer.zero_grad()


def accelerate(model, batches, **options):
    from accelerate import Accelerator

    accelerator = Accelerator(**options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model, optimizer = accelerator.prepare(lowtide.compile(model, memory=MEMORY), optimizer)
    for x, y in batches:
        accelerator.backward(model(x.to(accelerator.device), y.to(accelerator.device)))
        optimizer.step()
        optimizer.zero_grad()


def lightning(model, batches):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = lowtide.compile(model, memory=MEMORY)

        def training_step(self, batch):
            return self.model(*batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    lightning.Trainer(max_epochs=1, barebones=True).fit(Task(), loader)


def make_batches(count=4):
    return [(x, x[:, :1] * x[:, 1:2] + 1) for x in torch.randn(count, 2048, 32)]


if __name__ == "__main__":
    loops = {loop.__name__: loop for loop in (plain, ddp, accelerate, lightning)}
    if len(sys.argv) != 2 or sys.argv[1] not in loops:
        sys.exit(f"name one of {', '.join(loops)}")
    model, batches = Regression(), make_batches(40)
    before = model(*batches[0]).item()
    loops[sys.argv[1]](model, batches)
    print(f"the loss went from {before:.3f} to {model.cpu()(*batches[0]).item():.3f}")
