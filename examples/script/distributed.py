"""Several processes as one site: `torchrun --nproc-per-node 2 distributed.py`."""

import torch
from digits import Net, load
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import fedstride

torch.distributed.init_process_group("gloo")
model, (train, _) = DistributedDataParallel(Net()), load()
sampler = DistributedSampler(train)
loader = DataLoader(train, batch_size=16, sampler=sampler)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for round in fedstride.join(model, optimizer, examples=len(train), steps=len(loader)):
    sampler.set_epoch(round.number)
    for pixels, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(pixels), labels).backward()
        optimizer.step()

torch.distributed.destroy_process_group()
