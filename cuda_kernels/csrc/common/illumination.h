// The light that falls on a surface: one wide lamp, and a sky and a ground that each fill a hemisphere.
//
// `Illumination` in illumination.py has the same model. Light is linear, and a stored color is its square root.
#pragma once
#include "portable.h"

constexpr float kReflectance = 0.04f;         // of paint and plastic, seen head on
constexpr float kGrazingReflectance = 0.4f;   // less than 1, since the surface is rough
constexpr float kHighlightWidth = 0.04f;      // 1 - cos(the angle at which a highlight has fallen to a quarter)
constexpr float kBounceShare = 0.7f;          // of the light that a white hollow gives back to itself

template <class T>
SB_INLINE Vec3<T> normalized(Vec3<T> v) { return v * (1.0f / square_root(dot(v, v) + 1e-20f)); }

SB_INLINE Vec3<float> vec3_at(const float* values) { return {values[0], values[1], values[2]}; }

// The rotation, with any scale, of a (3, 4) pose.
SB_INLINE Mat3<float> rotation_at(const float* pose) { return {vec3_at(pose), vec3_at(pose + 4), vec3_at(pose + 8)}; }

struct Illumination {
  Vec3<float> to_lamp, to_sky, lamp, sky, ground;
  float lamp_radius;

  // `values` has the directions in body 0's frame, and the result has them in the camera's.
  static SB_INLINE Illumination in_camera(const float* values, const float* camera_from_world) {
    const Mat3<float> turn = rotation_at(camera_from_world);
    return {turn.times(vec3_at(values)), turn.times(vec3_at(values + 3)), vec3_at(values + 6), vec3_at(values + 9),
            vec3_at(values + 12), values[15]};
  }

  // The cosine to the lamp, with a soft end where the lamp sets.
  template <class T>
  SB_INLINE T facing(Vec3<T> normal) const {
    const T cosine = dot(normal, spread<T>(to_lamp));
    return 0.5f * (cosine + square_root(cosine * cosine + lamp_radius * lamp_radius));
  }

  template <class T>
  SB_INLINE Vec3<T> surroundings(T sky_share) const { return spread<T>(ground) + spread<T>(sky - ground) * sky_share; }

  template <class T>
  SB_INLINE Vec3<T> irradiance(Vec3<T> normal) const {
    return surroundings(0.5f + 0.5f * dot(normal, spread<T>(to_sky))) + spread<T>(lamp) * facing(normal);
  }

  // The gray irradiance, but no less than on a shaded wall: an object's underside is guessed from its sides.
  template <class T>
  SB_INLINE T brightness(Vec3<T> normal) const {
    const Vec3<T> light = irradiance(normal);
    const Vec3<float> wall = surroundings(0.5f);
    return at_least(light.x + light.y + light.z, filled<T>(wall.x + wall.y + wall.z));
  }

  // The stored color of a surface: Lambertian, with a highlight and Schlick's Fresnel term.
  template <class T>
  SB_INLINE Vec3<T> shade(Vec3<T> normal, Vec3<T> to_eye, Vec3<T> color, T openness, T gloss) const {
    const Vec3<T> albedo = {color.x * color.x, color.y * color.y, color.z * color.z};
    const T bounce = (kBounceShare / 3.0f) * (albedo.x + albedo.y + albedo.z);
    const Vec3<T> diffuse = irradiance(normal) * (openness / (1.0f - bounce * (1.0f - openness)));
    const T cosine = clamped_to(dot(normal, to_eye), 0.0f, 1.0f), slant = (1.0f - cosine) * (1.0f - cosine);
    const Vec3<T> mirrored = normal * (2.0f * cosine) - to_eye;
    const T miss = 1.0f + at_least(1.0f - dot(mirrored, spread<T>(to_lamp)), T{}) * (1.0f / kHighlightWidth);
    const T highlight = at_most(4.0f * facing(normal), filled<T>(1.0f)) / (2.0f * kHighlightWidth * miss * miss);
    const T fresnel = kReflectance + kGrazingReflectance * slant * slant * (1.0f - cosine);
    const T sky_share = clamped_to(0.5f + 1.5f * dot(mirrored, spread<T>(to_sky)), 0.0f, 1.0f);
    const Vec3<T> specular = (surroundings(sky_share) + spread<T>(lamp) * highlight) * (gloss * openness * fresnel);
    const auto encode = [](T light) { return square_root(clamped_to(light, 0.0f, 1.0f)); };
    return {encode(albedo.x * diffuse.x + specular.x), encode(albedo.y * diffuse.y + specular.y),
            encode(albedo.z * diffuse.z + specular.z)};
  }
};

// Splats hold the light of the scan. When one turns, its color follows the ratio of its new brightness to its old.
struct Relighting {
  int enabled;
  // (Gaussians, 4): the surface's normal in the body's frame, and 1 / its brightness as scanned. That is 0 to keep a color.
  const float* surfaces;
  const float* light;

  template <class T>
  SB_INLINE T gain(const T (&surface)[4], const Mat3<T>& camera_from_body, const float* camera_from_world) const {
    const Vec3<T> normal = normalized(camera_from_body.times({surface[0], surface[1], surface[2]}));
    const T ratio = Illumination::in_camera(light, camera_from_world).brightness(normal) * surface[3];
    return surface[3] > 0.0f ? square_root(ratio) : filled<T>(1.0f);
  }
};

#define SB_RELIGHTING_PARAMETERS int relights, const float *surfaces, const float *light
#define SB_RELIGHTING Relighting{relights, surfaces, light}
