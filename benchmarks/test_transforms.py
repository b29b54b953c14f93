import pytest

from benchmarks.targets import at_least
from benchmarks.transforms import HEIGHT, REPEATS, TRANSFORMS, WIDTH


@pytest.mark.parametrize(("name", "form"), [(name, form) for name, (forms, _) in TRANSFORMS.items() for form in forms])
def test_transform(name, form, rivals, race, report):
    for rival in rivals:
        rival.set_up("transforms.transform", name, form)
        rival.step()
    ours, theirs = (1e6 * seconds / REPEATS for seconds in race(rivals, rounds=3, steps=6, summary=min))
    assert rivals[0].result == pytest.approx(rivals[1].result, rel=0.02, abs=0.01)
    row = {"Transform": name, "Image": form, "minitensor": f"{ours:.0f}", "Tuned PyTorch": f"{theirs:.0f}"}
    report(f"Transforms of {HEIGHT} x {WIDTH} pixels, in us", row | {"Speed (1x)": at_least(theirs / ours, 1)})
