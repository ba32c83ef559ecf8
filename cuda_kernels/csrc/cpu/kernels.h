// The CPU kernels, as module.cpp hands them to Python. Each has a CUDA kernel of the same purpose.
#pragma once
#include "rows.h"
// The shared headers follow rows.h, since their templates need its overloads.
#include "../common/adam.h"
#include "../common/blend.h"
#include "../common/loss.h"
#include "../common/meshing.h"
#include "../common/project_backward.h"

constexpr int kTile = 32;           // pixels; 64 patches of 4 x 4, so a 64-bit mask covers a tile
constexpr int kBinGrain = 1 << 14;  // Gaussians that one task sorts into tiles
constexpr int kLossStrip = 120;     // rows that one task of the colour loss covers

// Every tile has a list of entries, each a splat's depth in the high 32 bits and its Gaussian in the low.
#define SB_SPLAT_PARAMETERS const float *splats, int view_count, int count, int width, int height

void project(SB_PROJECTION_PARAMETERS, float* splats);
void project_backward(SB_PROJECTION_PARAMETERS, SB_GRADIENT_PARAMETERS);
void count_entries(SB_SPLAT_PARAMETERS, Index* counts);
void write_entries(SB_SPLAT_PARAMETERS, const Index* starts, uint64_t* entries);
void blend(SB_SPLAT_PARAMETERS, const Index* tile_starts, uint64_t* entries, uint64_t* masks, SB_IMAGE_PARAMETERS);
void blend_backward(SB_SPLAT_PARAMETERS, const Index* tile_starts, const uint64_t* entries, const uint64_t* masks,
                    SB_IMAGE_GRADIENT_PARAMETERS, float* entry_moments, float* moments);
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
