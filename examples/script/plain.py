"""A plain PyTorch loop as a site."""

import torch
from digits import Net, load, score
from torch.utils.data import DataLoader

import fedstride

model, (train, test) = Net(), load()
loader = DataLoader(train, batch_size=32, shuffle=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for round in fedstride.join(
    model,
    optimizer,
    examples=len(train),
    steps=len(loader),
    evaluate=lambda model: score(model, test),
    test_examples=len(test),
):
    for pixels, labels in loader:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(pixels), labels)
        loss.backward()
        optimizer.step()
        round.report(loss)

print(f"accuracy of the final model here: {score(model, test)['accuracy']:.3f}")
