"""Write normalised `flawd scan --json --explain` output, so that `diff` can compare two commits.

python -m bench.scan_digest OUTPUT_FILE

The inputs are all real recordings in ../shared/data and fixed simulator seeds. The script imports
nothing from flawd and runs the checkout in the working directory, so it works at any commit.
"""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

DATA_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
VOLATILE_KEYS = frozenset({"id", "run", "time", "bundle"})
RECIPE = """
name = "digest"
diameter_mm = 500
least_diameter_mm = 460
reflectors = [{ angle_deg = 0, depth_mm = 25 }, { angle_deg = 100, depth_mm = 50 }]
"""
RAIL_SIMULATIONS = (
    "--instrument egt60 --seed 1 --metres 400",
    "--instrument egt60 --seed 2 --metres 80 --rails 2 --cut 20:23 --back-up 40:46",
    "--instrument avicon31 --seed 3 --metres 400",
    "--instrument avicon31 --seed 4 --metres 80 --rails 2 --cut 20:23 --back-up 40:46",
)
WHEEL_SIMULATIONS = (
    "--seed 1 --flaws 3",
    "--seed 2 --flaws 0",
    "--seed 3 --flaws 2 --dry 17",
    "--seed 4 --flaws 1 --turns 0.7",
)


def run_flawd(*arguments, exit_codes=(0,)):
    command = [sys.executable, "-m", "edge", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode not in exit_codes:
        sys.exit(f"flawd {arguments[0]} exited with status {result.returncode}:\n{result.stderr}")
    return result


def normalise_event(line):
    event = json.loads(line)
    return json.dumps(event | dict.fromkeys(VOLATILE_KEYS & event.keys(), "*"), sort_keys=True)


def scan_files(*arguments, exit_codes=(0,)):
    result = run_flawd(
        "scan", "--json", "--explain", "--backend=cpu", *arguments, exit_codes=exit_codes
    )
    return [normalise_event(line) for line in result.stdout.splitlines()]


def scan_nde_files():
    """`scan` refuses some of these. Only the refusal is recorded, as its wording may change."""
    paths = list_files("nde/*.nde")
    lines = scan_files(*paths, exit_codes=(0, 2))
    scanned = {event["source"] for event in map(json.loads, lines) if event["event"] == "summary"}
    return lines + [json.dumps({"refused": path}) for path in paths if path not in scanned]


def list_files(pattern):
    paths = sorted(map(str, DATA_DIRECTORY.glob(pattern)))
    return paths or sys.exit(f"no file matches {DATA_DIRECTORY / pattern}")


def simulate_recording(task, options, path, *arguments):
    run_flawd("simulate", task, *options.split(), *arguments, "--out", path)
    return path


def scan_simulated_rails(directory):
    paths = [
        simulate_recording("rail", options, directory / f"rail{index}.flawd")
        for index, options in enumerate(RAIL_SIMULATIONS)
    ]
    return scan_files(*paths)


def scan_simulated_wheels(directory):
    """All wheels with a reference wheel's calibration, then the first wheel without it."""
    (directory / "recipe.toml").write_text(RECIPE)
    recipe = f"--recipe={directory / 'recipe.toml'}"
    reference = simulate_recording("wheel", "--reference", directory / "reference.flawd", recipe)
    paths = [
        simulate_recording("wheel", options, directory / f"wheel{index}.flawd", recipe)
        for index, options in enumerate(WHEEL_SIMULATIONS)
    ]
    return scan_files(recipe, f"--reference={reference}", *paths) + scan_files(recipe, paths[0])


def create_digest(directory):
    real_scans = [
        ["--instrument=avicon31", *list_files("rail/avicon31/*.csv")],
        ["--instrument=egt60", *list_files("rail/trolley37/*.csv")],
        *(
            [f"--instrument={profile}", Path(profile).with_suffix(".csv")]
            for profile in list_files("rail/gct8c/*.toml")
        ),
    ]
    with ThreadPoolExecutor(2) as pool:
        futures = [
            pool.submit(scan_simulated_wheels, directory),
            pool.submit(scan_simulated_rails, directory),
            *(pool.submit(scan_files, *arguments) for arguments in real_scans),
            pool.submit(scan_nde_files),
        ]
    text = "".join(f"{line}\n" for future in futures for line in future.result())
    return text.replace(f"{DATA_DIRECTORY}/", "").replace(str(directory), "simulated")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with TemporaryDirectory() as temporary_directory:
        Path(sys.argv[1]).write_text(create_digest(Path(temporary_directory)))
