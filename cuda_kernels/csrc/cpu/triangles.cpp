// Triangle meshes, with one task for each band of rows. A lane is a triangle in the set-up, and a sample after it.
#include <vector>

#include "kernels.h"

namespace {

constexpr int kBand = 64;                         // rows
constexpr int kLanePixels = kLanes / kSamples;
constexpr int kWidePixels = 6;                    // in a wider box, each row's span is found first
constexpr int kTriangleFloats = sizeof(Triangle<float>) / sizeof(float);

// The samples of a band. Each thread keeps one, and `resolve` leaves it empty.
class Band {
 public:
  void start(int width, int top) {
    stride_ = Index(width + kLanePixels) * kSamples, top_ = top, width_ = width;
    if (Index(nearness_.size()) < kBand * stride_) {
      nearness_.resize(kBand * stride_), colors_.resize(kBand * stride_), bodies_.resize(kBand * stride_);
    }
    std::fill_n(begins_, kBand, width), std::fill_n(ends_, kBand, 0);
    for (int lane = 0; lane < kLanes; ++lane) {
      lane_u_[lane] = float(lane / kSamples) + sample_u(lane % kSamples), lane_v_[lane] = sample_v(lane % kSamples);
    }
  }

  SB_INLINE void draw(const Triangle<float>& triangle, int body) {
    const bool wide = triangle.right - triangle.left > kWidePixels;
    for (int y = int(triangle.top); y <= int(triangle.bottom); ++y) {
      float left = triangle.left, right = triangle.right;
      if (wide) narrow(triangle, float(y), left, right);
      const Index row = (y - top_) * stride_;
      int x = int(left);
      begins_[y - top_] = std::min(begins_[y - top_], x);
      for (; x <= int(right); x += kLanePixels) {
        const Index at = row + x * kSamples;
        const Fragment<Lanes> fragment(triangle, lane_u_ + float(x), lane_v_ + float(y));
        const Lanes before = load_lanes(&nearness_[at]);
        const IntLanes shows = fragment.is_nearer_than(before);
        if (!any_of(shows)) continue;
        const Vec3<Lanes> color = fragment.color(triangle);
        store_lanes(shows ? fragment.nearness : before, &nearness_[at]);
        store_where(shows, to_int(color.x) | to_int(color.y) << 8 | to_int(color.z) << 16, &colors_[at]);
        store_where(shows, IntLanes{} + body, &bodies_[at]);
      }
      ends_[y - top_] = std::max(ends_[y - top_], x);
    }
  }

  // The images start at the band's first row.
  void resolve(unsigned char* rgb, float* depth, int* ids) {
    for (int y = 0; y < kBand; ++y) {
      if (begins_[y] >= ends_[y]) continue;
      for (int x = begins_[y]; x < std::min(ends_[y], width_); ++x) {
        const Index at = y * stride_ + x * kSamples, pixel = Index(y) * width_ + x;
        const float* near = &nearness_[at];
        if (near[0] + near[1] + near[2] + near[3] == 0.0f) continue;
        resolve_pixel(near, &colors_[at], &bodies_[at], rgb + 3 * pixel, depth + pixel, ids + pixel);
      }
      std::fill_n(&nearness_[y * stride_ + begins_[y] * kSamples], (ends_[y] - begins_[y]) * kSamples, 0.0f);
    }
  }

 private:
  static SB_INLINE void store_where(IntLanes wanted, IntLanes values, int* to) {
    const IntLanes merged = wanted ? values : LaneRows{0}.load(to);
    std::memcpy(to, &merged, sizeof merged);
  }

  // Moves a row's ends to the pixels whose samples may lie inside all three edges.
  static SB_INLINE void narrow(const Triangle<float>& triangle, float y, float& left, float& right) {
    SB_UNROLL for (const Vec3<float>& edge : triangle.edges) {
      const float crossing = (edge.y * y + edge.z + kSampleReach * magnitude(edge.y)) / -edge.x;
      left = edge.x > 0.0f ? at_least(crossing + 0.5f, left) : left;
      right = edge.x < 0.0f ? at_most(crossing + 0.5f, right) : right;
    }
    left = at_most(left, triangle.right), right = at_least(right, triangle.left);
  }

  Lanes lane_u_, lane_v_;
  std::vector<float> nearness_;
  std::vector<int> colors_, bodies_;
  int begins_[kBand], ends_[kBand], top_, width_;
  Index stride_;
};

void draw_cluster(const PosedMesh& mesh, const float* cluster, Band& band) {
  for (int first = 0; first < kClusterSize; first += kLanes) {
    Triangle<Lanes> triangles;
    for (unsigned lanes = bits_of(mesh.set_up(LaneRows{first}, cluster, triangles)); lanes; lanes &= lanes - 1) {
      const char* column = reinterpret_cast<const char*>(&triangles) + __builtin_ctz(lanes) * sizeof(float);
      Triangle<float> triangle;
      SB_UNROLL for (int k = 0; k < kTriangleFloats; ++k) {
        std::memcpy(reinterpret_cast<char*>(&triangle) + k * sizeof(float), column + k * sizeof(Lanes), sizeof(float));
      }
      band.draw(triangle, mesh.body);
    }
  }
}

}  // namespace

void draw_meshes(SB_MESH_PARAMETERS, unsigned char* rgb, float* depth, int* ids) {
  const MeshInput in = SB_MESH_INPUT;
  const int bands = (height + kBand - 1) / kBand;
  parallel_for(view_count * bands, [&](int task) {
    const int view = task / bands, top = task % bands * kBand;
    thread_local Band own_band;
    Band& band = own_band;
    band.start(width, top);
    for (int number = 0; number < mesh_count; ++number) {
      const PosedMesh mesh(in, view, number, top, std::min(top + kBand, height) - 1);
      for (Index cluster = mesh.first_cluster; cluster < mesh.end_cluster; ++cluster) {
        if (mesh.may_show(cluster_balls + 4 * cluster)) draw_cluster(mesh, clusters + cluster * kClusterFloats, band);
      }
    }
    const Index first = (Index(view) * height + top) * width;
    band.resolve(rgb + 3 * first, depth + first, ids + first);
  });
}
