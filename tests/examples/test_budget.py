import re

from tests.support import ROOT, run_python

SCRIPT = ROOT / "examples" / "budget.py"


def test_it_shows_what_it_says():
    """In a process of its own, as its first figure is the peak of the whole process."""
    free, third, floor, below, *_ = run_python(
        f"import runpy; runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    ).splitlines()
    most = float(re.fullmatch(r"With no budget: peak (\S+) MiB", free)[1])
    pattern = r"Within (\S+) MiB: peak (\S+) MiB, .* (\d+) spills, .* Same bits: True"
    (budget, peak, spills), (least, least_peak, most_spills) = (
        map(float, re.fullmatch(pattern, line).groups()) for line in (third, floor)
    )
    assert least < budget and round(most / budget, 1) == 5
    assert round(peak, 1) <= budget and round(least_peak, 1) <= least and 0 < spills < most_spills
    assert below.startswith("Below the floor: cpu is out of memory")


def test_it_stays_short():
    assert len(SCRIPT.read_text().splitlines()) < 80
