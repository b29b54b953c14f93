"""What `import torchvision` finds in a child of `python -m minitensor`. It gives way to the alias."""

from minitensor.alias import take_over

take_over(__name__)
