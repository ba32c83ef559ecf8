// The CPU kernels, as module.cpp hands them to Python. Each has a CUDA kernel of the same purpose.
#pragma once
#include "rows.h"
// The shared headers follow rows.h, since their templates need its overloads.
#include "../common/adam.h"
#include "../common/contact_shading.h"
#include "../common/loss.h"
#include "../common/meshing.h"
#include "../common/project_backward.h"
#include "../common/shaded_images.h"
#include "../common/triangles.h"

constexpr int kTile = 32;         // pixels; 64 patches of 4 x 4, so a 64-bit mask covers a tile
constexpr int kRun = 2048;        // Gaussians that one task projects and sorts into tiles
constexpr int kWidestLanes = 16;  // arrays of splats are padded to a multiple of this
constexpr int kLossStrip = 120;   // rows that one task of the color loss covers

// lists.h describes these arrays. Each entry's mask has a bit for each patch of its tile that it was drawn on.
#define SB_LAYOUT_PARAMETERS int view_count, int count, int width, int height
#define SB_LAYOUT Layout{view_count, count, width, height}
#define SB_LIST_PARAMETERS \
  SB_LAYOUT_PARAMETERS, const float *splats, const Index *tile_starts, uint64_t *entries
// Color is (views, height, width, 3).
#define SB_PICTURE_PARAMETERS float red, float green, float blue, unsigned char *rgb, float *depth, int *ids

void project(SB_PROJECTION_PARAMETERS, SB_RELIGHTING_PARAMETERS, Index most_entries, float* splats, int* spans, Index* cells,
             Index* tile_starts);
void write_entries(SB_LAYOUT_PARAMETERS, const int* spans, const Index* cells, uint64_t* entries);
void blend(SB_LIST_PARAMETERS, uint64_t* masks, float red, float green, float blue, float* color, float* opacity,
           float* blended_depth, float* depth, int* ids);
void draw(SB_LIST_PARAMETERS, uint64_t* masks, SB_PICTURE_PARAMETERS);
void redraw(SB_LIST_PARAMETERS, SB_PICTURE_PARAMETERS, int still_count, const float* still_splats,
            const Index* still_starts, const uint64_t* still_entries, const uint64_t* still_masks,
            const unsigned char* still_rgb, const float* still_depth, const int* still_ids);
void blend_backward(SB_LIST_PARAMETERS, const uint64_t* masks, const float* color, const float* opacity,
                    const float* blended_depth, const float* d_color, const float* d_opacity,
                    const float* d_blended_depth, const Index* cells, Index* cell_ends, float* entry_moments);
void project_backward(SB_PROJECTION_PARAMETERS, const Index* cells, const Index* cell_ends, SB_GRADIENT_PARAMETERS);
void color_loss(const float* image, const float* target, int planes, int width, int height, float l1_gain,
                float ssim_gain, float* gradient, float* losses);
void depth_gradient(int count, const float* blended_depth, const float* opacity, const float* target, float gain,
                    float knee, float* d_blended_depth, float* d_opacity);
void adam(SB_ADAM_PARAMETERS);
void index_blocks(int count, SB_TABLE_PARAMETERS);
void find_blocks(SB_SEARCH_PARAMETERS, SB_TABLE_PARAMETERS);
void integrate(SB_INTEGRATION_PARAMETERS, const int* listed, const int* counters, int stamp);
void carve(SB_INTEGRATION_PARAMETERS);
void count_cubes(SB_CUBES_PARAMETERS, int* codes, int* vertex_counts, int* face_counts);
void write_cubes(SB_CUBES_PARAMETERS, const Index* keys, const int* codes, const int* vertex_ends,
                 const int* face_ends, float* vertices, int* faces);

void draw_meshes(SB_MESH_PARAMETERS, unsigned char* rgb, float* depth, int* ids);
void hidden_light(SB_CASTERS_PARAMETERS, const float* points, const int* bodies, float* hidden);
void shade_lattice(SB_SHADED_PARAMETERS, float* gains);
void shade_cells(SB_SHADED_PARAMETERS, const float* gains, unsigned char* rgb);
void shade_contacts(SB_CONTACT_PARAMETERS, unsigned char* rgb);
