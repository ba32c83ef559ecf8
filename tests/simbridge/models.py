"""Small URDFs, written for the tests."""


def link(name, size=None, at=(0, 0, 0), color="0.9 0.9 0.9"):
    if size is None:
        return f'<link name="{name}"/>'
    shape = f'<origin xyz="{_text(at)}"/><geometry><box size="{_text(size)}"/></geometry>'
    paint = f'<material name="{name}"><color rgba="{color} 1"/></material>'
    return f'<link name="{name}"><visual>{shape}{paint}</visual><collision>{shape}</collision></link>'


def joint(name, kind, parent, child, at, axis=(0, 1, 0), limits=(-2.9, 2.9), more="", rpy=(0, 0, 0)):
    ends = f'<parent link="{parent}"/><child link="{child}"/>'
    ends += f'<origin xyz="{_text(at)}" rpy="{_text(rpy)}"/><axis xyz="{_text(axis)}"/>'
    limit = f'<limit lower="{limits[0]}" upper="{limits[1]}" effort="80" velocity="2.5"/>'
    return f'<joint name="{name}" type="{kind}">{ends}{limit}{more}</joint>'


def _text(numbers):
    return " ".join(map(str, numbers))


def write_urdf(path, *elements):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'<robot name="model">{"".join(elements)}</robot>')
    return path


def write_arm(folder):
    """A green arm whose fingers swing, one as the mirror of the other. Returns its description."""
    green, z, x = "0.1 0.8 0.2", (0, 0, 1), (1, 0, 0)
    write_urdf(
        folder / "arm.urdf",
        link("base", (0.16, 0.12, 0.08), (-0.02, 0, 0.04), green),
        link("column", (0.08, 0.08, 0.2), (0, 0, 0.1), green),
        link("upper", (0.06, 0.06, 0.34), (0, 0.05, 0.15), green),
        link("lower", (0.05, 0.05, 0.32), (0, 0, 0.15), green),
        link("roll", (0.03, 0.03, 0.03), color=green),
        link("wrist", (0.04, 0.04, 0.06), (0, 0, 0.03), green),
        link("hand", (0.04, 0.09, 0.03), (0, 0, 0.015), green),
        link("left", (0.02, 0.008, 0.09), (0, 0, 0.045)),
        link("right", (0.02, 0.008, 0.09), (0, 0, 0.045)),
        joint("pan", "revolute", "base", "column", (0, 0, 0.08), z),
        joint("shoulder", "revolute", "column", "upper", (0, 0, 0.17)),
        joint("elbow", "revolute", "upper", "lower", (0, 0, 0.3)),
        joint("twist", "continuous", "lower", "roll", (0, 0, 0.3), z),
        joint("bend", "revolute", "roll", "wrist", (0, 0, 0.02)),
        joint("turn", "revolute", "wrist", "hand", (0, 0, 0.06), z),
        joint("jaw", "revolute", "hand", "left", (0, 0.02, 0.03), x, (-0.3, 0.18)),
        joint(
            "other_jaw",
            "revolute",
            "hand",
            "right",
            (0, -0.02, 0.03),
            x,
            (-0.18, 0.3),
            '<mimic joint="jaw" multiplier="-1"/>',
        ),
    )
    (folder / "arm.toml").write_text(
        'urdf = "arm.urdf"\ntool_link = "hand"\n[gripper]\njoint = "jaw"\nclosed = 0.178\nopen = -0.25\n'
    )
    return folder / "arm.toml"


def write_chest(folder):
    """A blue block with a yellow lid that slides along x."""
    return write_urdf(
        folder / "chest.urdf",
        link("body", (0.1, 0.1, 0.06), (0, 0, 0.03), "0.1 0.2 0.9"),
        link("lid", (0.1, 0.1, 0.02), (0, 0, 0.012), "0.9 0.8 0.1"),
        joint(
            "slide",
            "prismatic",
            "body",
            "lid",
            (0, 0, 0.06),
            (1, 0, 0),
            (0, 0.08),
            '<dynamics friction="0.5"/>',
        ),
    )
