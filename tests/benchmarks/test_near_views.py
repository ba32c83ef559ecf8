import numpy as np

from benchmarks.near_views import hold_out_near_views, split_views
from reconstruct.scans.formats import read_scan
from simbridge.demo.tabletop import make_tabletop, write_scan


def test_exactly_the_half_of_the_frames_nearest_to_the_objects_is_held_out(table_scene, tmp_path):
    tabletop = make_tabletop()
    write_scan(tabletop, tmp_path, 6, 48, 36)
    scan, scene_from_scan = read_scan(tmp_path), np.linalg.inv(tabletop.scan_from_table)
    manifest = table_scene.manifest.model_copy(update={"scene_from_scan": scene_from_scan.tolist()})
    manifest = manifest.model_copy(update={"objects": manifest.objects[:1]})
    split = hold_out_near_views(scan, split_views(scan, manifest))
    distances = np.linalg.norm((scene_from_scan @ split.poses)[:, :3, 3] - (0.09, -0.1, 0.025), axis=1)
    assert len(split) == 6 and split.held_out == sorted(np.argsort(distances)[:3])
