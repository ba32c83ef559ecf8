"""Store an object's contact shading as a PNG image, and read it back."""

from pathlib import Path

import numpy as np
from PIL import Image

from cuda_kernels.contact_shading import ContactMap
from reconstruct.core.errors import InputError
from reconstruct.core.transforms import invert
from reconstruct.scene.manifest import Contact, SceneObject


def write_contact(folder: Path, entry: SceneObject, contact: ContactMap) -> SceneObject:
    """Write a map, which is posed in the scene frame, beside an object's files. Return the new entry."""
    path = Path(entry.splats).with_name("contact.png").as_posix()
    Image.fromarray(contact.gains).save(folder / path)
    pose = invert(np.array(entry.scene_from_object)) @ contact.body_from_map
    record = Contact(image=path, pixel_size_m=contact.spacing, object_from_image=pose.tolist())
    return entry.model_copy(update={"contact": record})


def read_contact(folder: Path, record: Contact) -> ContactMap:
    """Return the map, posed in its object's frame."""
    try:
        with Image.open(folder / record.image) as image:
            gains = np.array(image.convert("RGB"))
    except OSError as error:
        raise InputError(
            f"{folder / record.image} is not a readable image. Build the scene again."
        ) from error
    return ContactMap(gains, record.pixel_size_m, np.array(record.object_from_image))
