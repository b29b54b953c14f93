"""Train a network in a third of the memory that it asks for, and get the same weights, bit for bit.

python examples/budget.py
"""

import minitensor as flow
from minitensor import nn, optim

BLOCKS, WIDTH, BATCH = 16, 64, 4096


def train(device: str) -> list[flow.Tensor]:
    """An ordinary training loop, which knows nothing of budgets. Returns the weights."""
    flow.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(BLOCKS))
    model = nn.Sequential(*blocks, nn.Dropout(0.1), nn.Linear(WIDTH, 10)).to(device)
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(3):
        inputs, labels = flow.randn(BATCH, WIDTH).to(device), flow.randint(10, (BATCH,)).to(device)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return [weight.detach().to("cpu") for weight in model.parameters()]


def train_within(budget: int, expected: list[flow.Tensor]) -> flow.remat.Stats:
    # This is all that it takes: set a budget, and put the model and its batches on "cpu+remat" or "cuda+remat".
    flow.remat.set_budget(budget)
    flow.remat.reset_stats()
    weights = train("cpu+remat")
    stats = flow.remat.stats()
    same = all(map(flow.equal, weights, expected))
    print(f"Within {budget / 2**20:.1f} MiB: {stats}. Same bits: {same}")
    return stats


def main() -> None:
    # Backward needs what forward computed, so these activations pile up. They are nearly all of the peak.
    flow.cpu.reset_peak_memory_stats()
    expected = train("cpu")
    peak = flow.cpu.max_memory_allocated()
    print(f"With no budget: peak {peak / 2**20:.1f} MiB")

    # A remat device remembers which op made each activation. When memory is short it drops the ones that are cheapest
    # to make again (an eviction), and runs their ops again when backward reads them (a replay). Dropout repeats too.
    stats = train_within(peak // 3, expected)

    # Weights, gradients and the batch cannot be made again. Those and the largest op's operands are the floor.
    # Every budget from there up works, and a tighter one only costs more time.
    train_within(stats.floor, expected)

    # A budget is a hard limit. Below the floor there is an error, which says what holds the memory.
    try:
        train_within(stats.floor // 2, expected)
    except flow.OutOfMemoryError as error:
        print(f"Below the floor: {error}")


if __name__ == "__main__":
    main()
