"""Load a scene's splats and meshes as rigid bodies, and render them at given poses, shaded by its light."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from cuda_kernels.batch_renderer import BatchRenderer, StaticLayerCache
from cuda_kernels.contact_shading import ContactMap, ContactShading
from cuda_kernels.gaussians import SH_DC, Gaussians, concatenate
from cuda_kernels.illumination import EVEN_ILLUMINATION, Illumination
from cuda_kernels.meshes import Mesh, MeshRenderer
from cuda_kernels.shadows import Lighting, ShadowCaster, Shadows
from cuda_kernels.views import Views
from reconstruct.core.transforms import make_pose, rotation_about_z
from reconstruct.scene.contact_images import read_contact
from reconstruct.scene.dilation import read_splats_for_rendering
from reconstruct.scene.entities import BACKGROUND_INDEX, Entity, EntityTable
from reconstruct.scene.manifest import Manifest
from reconstruct.scene.reader import read_triangles
from reconstruct.scene.shadow_casters import fit_shadow_casters, make_lighting
from reconstruct.scene.splat_operations import transform_splats
from reconstruct.scene.splat_ply import read_ply
from reconstruct.scene.triangles import Triangles
from reconstruct.splats.contact_shading import bake_contacts
from reconstruct.splats.illumination import find_surface_normals, get_illumination
from reconstruct.splats.lighting import StaticShadows
from simbridge.rendering.images import Supersampler, View
from simbridge.rendering.mesh_cache import load_object_mesh

# The limit exceeds any robot's fixed cameras, and bounds memory when a camera is fixed only within a call.
MAX_STATIC_LAYERS = 12


class BodyLook(NamedTuple):
    """The geometry that is rendered for one body, in that body's frame."""

    splats: Gaussians | None = None
    surfaces: np.ndarray | None = None  # With these, the splats are shaded again when the body turns.
    meshes: Sequence[Mesh] = ()
    casters: Sequence[ShadowCaster] = ()
    hides_splats: bool = False  # The meshes replace the splats, which are kept for the viewer and exports.


@dataclass(frozen=True)
class SplatBodies:
    """The splats and meshes of the first `body_count` entities of an entity table, each in its own frame."""

    gaussians: Gaussians
    bodies: torch.Tensor  # (N,) int32, the body of each Gaussian
    body_count: int
    background: Sequence[float]
    lighting: Lighting | None = None  # Without it nothing casts a shadow.
    casters: Sequence[Sequence[ShadowCaster]] = ()  # For each body.
    illumination: Illumination = EVEN_ILLUMINATION
    surfaces: torch.Tensor | None = None  # (N, 4), from `Illumination.describe_surfaces`; 0 keeps a color.
    meshes: Sequence[tuple[int, Mesh]] = ()  # Each with its body.
    hidden_bodies: Sequence[int] = ()  # Those whose splats are not drawn.
    contacts: Mapping[int, ContactMap] = field(default_factory=dict)  # By body.
    carriers: Sequence[int] = ()  # The bodies besides the background on which contact shading can fall.
    _static_layers: dict[Hashable, StaticLayerCache] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_parts(
        cls, parts: Sequence[Gaussians], background: Sequence[float], device: torch.device
    ) -> Self:
        """Make one body from each of `parts`, whose splats are in that body's frame."""
        bodies = _make_body_indices(parts).to(device)
        return cls(concatenate(parts).to(device), bodies, len(parts), background)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the splats without the renderer and its caches, which belong to this process."""
        return type(self), tuple(getattr(self, item.name) for item in fields(self) if item.init)

    def add_entities(self, looks: Mapping[int, BodyLook]) -> Self:
        """Return a copy with more bodies, whose entity indices must continue from `body_count`."""
        added = {index: looks[index] for index in range(self.body_count, self.body_count + len(looks))}
        device = self.gaussians.device
        gaussians, bodies = [self.gaussians], [self.bodies]
        surfaces = [_make_blank_surfaces(self.gaussians) if self.surfaces is None else self.surfaces]
        for index, look in added.items():
            if look.splats is not None:
                gaussians.append(look.splats.to(device))
                bodies.append(self.bodies.new_full((len(look.splats),), index))
                own = _make_blank_surfaces(look.splats) if look.surfaces is None else look.surfaces
                surfaces.append(torch.as_tensor(own, device=device))
        return replace(
            self,
            gaussians=concatenate(gaussians) if len(gaussians) > 1 else self.gaussians,
            bodies=torch.cat(bodies),
            body_count=self.body_count + len(added),
            casters=[*self.casters, *(look.casters for look in added.values() if self.lighting)],
            surfaces=torch.cat(surfaces),
            meshes=[*self.meshes, *((index, mesh) for index, look in added.items() for mesh in look.meshes)],
            hidden_bodies=[*self.hidden_bodies, *(index for index in added if added[index].hides_splats)],
        )

    def find_shaded_bodies(self) -> np.ndarray:
        """Return a mask of the bodies whose colors follow the `illumination` that they are rendered in."""
        shaded = np.isin(np.arange(self.body_count), [body for body, _ in self.meshes])
        if self.surfaces is not None:
            shaded[self.bodies[self.surfaces[:, 3] > 0].unique().numpy(force=True)] = True
        return shaded

    def with_flat_colors(self, levels: torch.Tensor, background: float) -> Self:
        """Return a copy whose splats have (N,) gray `levels` and whose meshes are black. Shadows remain."""
        sh_dc = ((levels.to(self.gaussians.means) - 0.5) / SH_DC)[:, None].repeat(1, 3)
        return replace(
            self,
            gaussians=replace(self.gaussians.with_degree(0), sh_dc=sh_dc),
            background=(background,) * 3,
            illumination=EVEN_ILLUMINATION._replace(sky=np.zeros(3), ground=np.zeros(3)),
            surfaces=None,
        )

    def render(
        self,
        intrinsics: np.ndarray,
        scene_from_camera: np.ndarray,
        width: int,
        height: int,
        scene_from_body: np.ndarray,
        fixed: bool = False,
        scales: np.ndarray | None = None,
        lighting: Lighting | None = None,
        illumination: Illumination | None = None,
    ) -> View[Any]:
        """Render V views from (V, entities, 4, 4) poses and either one camera or V.

        Entities that have no splats here are ignored. A `fixed` camera sees the same background in all views
        and in later calls, so the background is rendered only once. `scales` has a factor for each entity,
        which resizes it but not its shadow. `lighting` replaces the scene's for the shadows, and
        `illumination` for the shading.
        """
        sampler = Supersampler.for_image(width, height)
        poses = scene_from_body[..., : self.body_count, :, :]
        size = sampler.size(width, height)
        views = Views.from_poses(sampler.intrinsics(intrinsics), scene_from_camera, *size, poses)
        resized = views if scales is None else views.scale_bodies(scales[: self.body_count])
        illumination = illumination or self.illumination
        static_layer = self._get_static_layer(views[:1]) if fixed else None
        rendered = self._renderer.render(resized, static_layer, illumination)
        if self.meshes:
            self._mesh_renderer.draw_on(rendered, resized, illumination)
        if self._shadows is not None:
            shadows = self._shadows if lighting is None else self._shadows.with_lighting(lighting)
            shadows.cast_on(rendered, views)
        if self.contacts:
            self._contact_shading.cast_on(rendered, views)
        images = View(rendered.rgb, rendered.depth, rendered.ids)
        return sampler.downsample(images.to_numpy() if rendered.rgb.is_cpu else images)

    @cached_property
    def _renderer(self) -> BatchRenderer:
        rows: torch.Tensor | slice = slice(None)
        if self.hidden_bodies:
            rows = ~torch.isin(self.bodies, self.bodies.new_tensor(self.hidden_bodies))
        surfaces = None if self.surfaces is None else self.surfaces[rows]
        return BatchRenderer(
            self.gaussians[rows], self.bodies[rows], self.body_count, self.background, surfaces
        )

    @cached_property
    def _mesh_renderer(self) -> MeshRenderer:
        return MeshRenderer(self.meshes, self.gaussians.device)

    @cached_property
    def _shadows(self) -> Shadows | None:
        if self.lighting is None:
            return None
        return Shadows.from_casters(self.casters, self.lighting, self.gaussians.device)

    @cached_property
    def _contact_shading(self) -> ContactShading:
        carriers = [body in self.carriers for body in range(self.body_count)]
        return ContactShading(self.contacts, carriers, self.gaussians.device)

    def _get_static_layer(self, view: Views) -> StaticLayerCache:
        pinhole, pose = view.pinholes.numpy(), view.camera_from_body.numpy()[0, 0]
        key = (view.width, view.height, pinhole.tobytes(), pose.tobytes())
        layers = self._static_layers  # An LRU cache: the most recently used layer is last.
        layers[key] = layer = layers.pop(key, None) or self._renderer.cache_static_layer(view)
        if len(layers) > MAX_STATIC_LAYERS:
            del layers[next(iter(layers))]
        return layer


def _make_body_indices(parts: Sequence[Gaussians]) -> torch.Tensor:
    return torch.cat([torch.full((len(part),), i, dtype=torch.int32) for i, part in enumerate(parts)])


def _make_blank_surfaces(splats: Gaussians) -> torch.Tensor:
    return splats.means.new_zeros(len(splats), 4)


def load_scene_splats(folder: Path, manifest: Manifest, device: torch.device) -> SplatBodies:
    """Load the splats of the background, the objects and their parts. Fixtures join the background."""
    entities = EntityTable(folder, manifest)
    scanned = read_splats_for_rendering(entities, entities[BACKGROUND_INDEX])
    background = SplatBodies.from_parts(
        [_complete_background(scanned, entities)], manifest.background.color, device
    )
    background = replace(background, illumination=get_illumination(manifest, scanned))
    if manifest.light is not None:
        background = replace(background, lighting=make_lighting(manifest.light), casters=[[]])
    return add_stored_splats(background, entities, entities.of_kind("object", "part"))


def _load_contacts(folder: Path, entities: list[Entity]) -> dict[int, ContactMap]:
    records = {entity.index: entity.entry.contact for entity in entities if entity.entry and not entity.base}
    return {index: read_contact(folder, record) for index, record in records.items() if record}


def add_stored_splats(bodies: SplatBodies, entities: EntityTable, added: list[Entity]) -> SplatBodies:
    """Return `bodies` with these objects, parts or fixtures added."""
    looks = {entity.index: _load_look(bodies, entities, entity) for entity in added}
    contacts = {**bodies.contacts, **_load_contacts(entities.folder, added)}
    return replace(bodies.add_entities(looks), contacts=contacts, carriers=[*bodies.carriers, *looks])


def _load_look(bodies: SplatBodies, entities: EntityTable, entity: Entity) -> BodyLook:
    folder = entities.folder
    splats, mesh = read_splats_for_rendering(entities, entity), _read_rigid_mesh(folder, entity)
    points = splats.means.numpy() if mesh is None else mesh.vertices
    look = BodyLook(splats, casters=fit_shadow_casters(points) if bodies.lighting else [])
    if entity.kind == "fixture":  # It must look as it does when it is part of the background's splats.
        return look
    if entity.visual is not None:
        return look._replace(meshes=[load_object_mesh(folder / entity.visual)], hides_splats=True)
    if entity.entry is None or mesh is None:
        return look
    normals = find_surface_normals(splats.means.numpy(), mesh.vertices[mesh.faces])
    scanned_pose = make_pose(rotation_about_z(-entity.entry.turned_rad)) @ entity.stored_pose
    return look._replace(surfaces=bodies.illumination.describe_surfaces(normals, scanned_pose))


def _complete_background(splats: Gaussians, entities: EntityTable) -> Gaussians:
    """Return the background's splats, with the fill, the fixtures and their shadows merged in."""
    folder, light = entities.folder, entities.manifest.light
    if (fill := entities.manifest.background.fill) is not None:
        splats = concatenate([splats, read_ply(folder / fill)])
    fixtures = entities.of_kind("fixture")
    if fixtures and light is not None:
        casters = [[], *(_load_casters(folder, fixture) for fixture in fixtures)]
        poses = entities.poses()[entities.indices("background", "fixture")]
        splats = StaticShadows(light, casters, poses).cast_on(splats, np.zeros(len(splats), np.int32))
    contacts = _load_contacts(folder, fixtures)
    splats = bake_contacts(splats, np.zeros(len(splats), np.int32), contacts, entities.poses())
    placed = [
        transform_splats(read_splats_for_rendering(entities, entity), entity.stored_pose)
        for entity in fixtures
    ]
    return concatenate([splats, *placed])


def _load_casters(folder: Path, fixture: Entity) -> list[ShadowCaster]:
    assert fixture.entry is not None
    return fit_shadow_casters(read_triangles(folder / fixture.entry.mesh).vertices)


def _read_rigid_mesh(folder: Path, entity: Entity) -> Triangles | None:
    """Return a rigid object's mesh. A link of an articulated object has none of its own."""
    if entity.entry is not None and entity.entry.kind == "rigid":
        return read_triangles(folder / entity.entry.mesh)
    return None
