"""Train a network in a fifth of the memory that it asks for, and get the same weights, bit for bit.

python examples/budget.py
"""

import minitensor as flow
from minitensor import nn, optim

BLOCKS, WIDTH, BATCH = 16, 384, 512


def train() -> list[flow.Tensor]:
    """An ordinary training loop, which knows nothing of budgets. Returns the weights."""
    flow.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(BLOCKS))
    model = nn.Sequential(*blocks, nn.Dropout(0.1), nn.Linear(WIDTH, 10))
    optimizer = optim.AdamW(model.parameters())
    for _ in range(3):
        inputs, labels = flow.randn(BATCH, WIDTH), flow.randint(10, (BATCH,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    return list(model.parameters())


def train_within(budget: int, expected: list[flow.Tensor]) -> flow.remat.Stats:
    flow.remat.set_budget(budget, devices=["cpu"])  # this is all that it takes, or else MINITENSOR_BUDGET
    flow.remat.reset_stats()
    same = all(map(flow.equal, train(), expected))
    stats = flow.remat.stats()
    print(f"Within {budget / 2**20:.1f} MiB: {stats}. Same bits: {same}")
    return stats


def main() -> None:
    # About half of the peak is weights, gradients and Adam's state. The rest is activations, which wait for backward.
    flow.cpu.reset_peak_memory_stats()
    expected = train()
    peak = flow.cpu.max_memory_allocated()
    print(f"With no budget: peak {peak / 2**20:.1f} MiB")

    # When memory is short, the device takes out whatever costs least to have again and is needed last. An activation
    # may be dropped (an eviction) and its op run again (a replay). Anything may be written to disk (a spill).
    stats = train_within(peak // 5, expected)

    # So only the operands of one op have to fit at once. The largest op's are the floor.
    # Every budget from there up works, and a tighter one only costs more time.
    train_within(stats.floor, expected)

    # A budget is a hard limit. Below the floor there is an error, which says where, why, and what to try.
    try:
        train_within(stats.floor // 2, expected)
    except flow.OutOfMemoryError as error:
        print(f"Below the floor: {error}")


if __name__ == "__main__":
    main()
