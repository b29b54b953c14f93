"""Storage that holds bytes, and the running of calls on it. It knows nothing of tensors or gradients.

executor, preparing       the interface, and from an op and its inputs' specs to a call
device, cpu, cuda, meta   the executors of devices. `remat/` wraps any of them
runtime                   which executor a device, or a call, has
storage, backing, io      bytes on a device, their copies off it, and the transfers between the two
spill, staging, direct_io where those copies go; a GPU's way to a file; and the way round the system's cache
"""
