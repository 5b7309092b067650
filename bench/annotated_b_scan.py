"""Draw the manual's annotated B-scan: python -m bench.annotated_b_scan docs/b-scan.png"""

import sys

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Patch, Rectangle

from calib.simulators.rail import flaws, landmarks
from calib.simulators.rail.scene import Scene
from edge.link.profile import HEAD_DEPTH_MM, load_rail_profile
from edge.rail.bscan.projection import HEAD_ROW_MM, HEAD_ROWS, SECTION_ROW_MM, WINDOW_MM, Projector

PROFILE = load_rail_profile("avicon31")
SEED, RAIL_END_MM, HEAD_FLAW_MM, BASE_CRACK_MM, TROLLEY_MM = 4, 330.0, 720.0, 860.0, 620.0
COLOURS = np.array(["#d55e00", "#008a5e", "#0060b2"])  # one per RGB plane
ARROW = {"arrowstyle": "-", "color": "0.35", "lw": 0.8}


def simulate_scan():
    steps_mm = np.arange(-500, WINDOW_MM + 500, PROFILE.step_mm)
    scene = Scene(PROFILE, np.random.default_rng(SEED), steps_mm)
    holes = landmarks.add_joint(scene, RAIL_END_MM)
    flaws.add_flaw(scene, "head_middle", HEAD_FLAW_MM, None, None)
    flaws.add_flaw(scene, "base_crack", BASE_CRACK_MM, None, None)
    return Projector(PROFILE)(scene.simulate_echoes()[0]), holes, scene.height_mm


def add_annotation(axes, text, point, text_position):
    axes.annotate(
        text, point, text_position, arrowprops=ARROW, ha="center", va="center", fontsize=9
    )


def draw_rail(axes, holes, height_mm):
    axes.add_patch(Rectangle((0, 0), WINDOW_MM, height_mm, color="0.9"))
    axes.plot((0, WINDOW_MM), (HEAD_DEPTH_MM,) * 2, color="0.7", lw=0.8)
    axes.plot((RAIL_END_MM,) * 2, (0, height_mm), color="white", lw=4)
    for hole in holes:
        axes.add_patch(Circle((hole.x_mm, hole.depth_mm), hole.radius_mm, color="white"))
    axes.plot((HEAD_FLAW_MM - 3, HEAD_FLAW_MM + 3), (12, 32), color="black", lw=2)
    axes.plot((BASE_CRACK_MM,) * 2, (height_mm - 14, height_mm), color="black", lw=2)
    add_annotation(axes, "head flaw", (HEAD_FLAW_MM + 3, 30), (800, 70))
    add_annotation(axes, "base crack", (BASE_CRACK_MM, height_mm - 14), (900, 120))
    add_annotation(axes, "rail end, with bolt holes", (RAIL_END_MM, 0), (220, -28))
    for name, plane, label_position in (
        ("N0", 0, (790, -28)),
        ("F70", 0, (700, -28)),
        ("F58G", 1, (610, -28)),
        ("F42", 1, (520, -28)),
        ("B42", 2, (440, -28)),
    ):
        probe = next(channel for channel in PROFILE.channels if channel.name == name)
        depth_mm = HEAD_DEPTH_MM if probe.role.startswith("head") else height_mm
        x_mm = TROLLEY_MM + probe.offset_mm
        beam_offset_mm = depth_mm / probe.vertical_component * probe.longitudinal_component
        axes.plot((x_mm, x_mm + beam_offset_mm), (0, depth_mm), color=COLOURS[plane], lw=1.3)
        axes.add_patch(Rectangle((x_mm - 6, -8), 12, 8, color="0.25"))
        add_annotation(axes, f"{name}, {probe.angle_deg:g}°", (x_mm, -8), label_position)
    axes.set(ylim=(height_mm + 5, -45), ylabel="depth, mm", aspect=1)
    axes.set_title("The rail from the side, and five of the nine probes", loc="left")


def draw_strip(axes, points, max_depth_mm, title):
    sizes = np.interp(points.amplitude_db, (-6, 12), (1, 12))
    axes.scatter(points.x_mm, points.depth_mm, sizes, COLOURS[points.plane], linewidths=0)
    axes.set(ylim=(max_depth_mm, 0), ylabel="depth, mm", aspect=1)
    axes.set_title(title, loc="left")


def add_legend(axes, *names):
    handles = [Patch(color=colour, label=name) for colour, name in zip(COLOURS, names, strict=True)]
    axes.legend(
        handles=handles, ncols=3, loc="lower right", bbox_to_anchor=(1, 0.98), frameon=False
    )


def find_nearest_echo(points, x_mm, depth_mm):
    strong_points = points[points.amplitude_db >= 0]
    index = np.hypot(strong_points.x_mm - x_mm, strong_points.depth_mm - depth_mm).argmin()
    return strong_points.x_mm[index], strong_points.depth_mm[index]


def main(path):
    points, holes, height_mm = simulate_scan()
    figure = Figure(figsize=(10, 7.6), layout="constrained")
    rail_axes, head_axes, section_axes = figure.subplots(
        3, sharex=True, height_ratios=(226, 128, 224)
    )
    draw_rail(rail_axes, holes, height_mm)

    head_points = points[(points.row >= 0) & (points.row < HEAD_ROWS)]
    draw_strip(head_axes, head_points, HEAD_ROWS * HEAD_ROW_MM, "Its B-scan: the head probes")
    add_legend(head_axes, "70°", "58°, gauge side", "58°, field side")
    add_annotation(
        head_axes,
        "the rail end's own echoes",
        find_nearest_echo(head_points, RAIL_END_MM, 45),
        (160, 100),
    )
    add_annotation(
        head_axes, "head flaw: alarm", find_nearest_echo(head_points, HEAD_FLAW_MM, 25), (850, 80)
    )

    section_points, hole = points[points.row >= HEAD_ROWS], holes[0]
    draw_strip(
        section_axes, section_points, 112 * SECTION_ROW_MM, "The 0° probe, and the two web probes"
    )
    add_legend(section_axes, "0°", "42°, forward", "42°, backward")
    top_mm = hole.depth_mm - hole.radius_mm
    point = find_nearest_echo(section_points, hole.x_mm, top_mm)
    add_annotation(
        section_axes,
        "a flaw-free hole: a 0° arc, and a trace from each web probe",
        point,
        (300, 30),
    )
    add_annotation(section_axes, "the hole's shadow", (hole.x_mm, height_mm), (250, 212))
    add_annotation(section_axes, "back wall: the probe is coupled", (640, height_mm), (640, 208))
    add_annotation(
        section_axes,
        "base crack: alarm",
        find_nearest_echo(section_points, BASE_CRACK_MM, height_mm - 12),
        (830, 105),
    )
    section_axes.set(xlim=(0, WINDOW_MM), xlabel="along the rail, mm (simulated)")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    main(sys.argv[1])
