#pragma once

#include <memory>
#include <span>

#include "machine/warp.h"

namespace softgpu {

enum class Use : u8 {
  kRead,
  kWrite,
  kConstantRead,  ///< ld.global.nc
  kStrong,        ///< Volatile, relaxed, acquire or release.
  kAtomic,
  kCopyStart,  ///< To shared memory. The write may happen from here until it has landed.
  kCopyEnd,
  kProductRead,  ///< By wgmma.
};

/// One instruction's accesses to global or shared memory.
struct Access {
  Space space;
  Use use;
  Mask lanes;
  u32 bytes;
  const u64* addresses;  ///< By lane.
  u32 statement;
};

/// Sees a launch's accesses and synchronisation. A barrier is named by its number, or its address.
class Watcher {
 public:
  virtual ~Watcher() = default;
  /// Null if the settings ask for none.
  static std::unique_ptr<Watcher> for_launch(const Launch& launch);

  virtual void start(const Block&) {}
  virtual void access(const Warp& warp, const Access& access) = 0;
  virtual void sync_warp(const Warp&) {}
  virtual void fence_proxy(const Warp&) {}
  virtual void arrive(const Warp&, u32 /*barrier*/) {}
  virtual void open(const Block&, u32 /*barrier*/) {}
  virtual void pass(const Warp&, u32 /*barrier*/) {}
  virtual void finish(std::span<const Block>) {}
};

std::unique_ptr<Watcher> make_counter(const Launch& launch);
std::unique_ptr<Watcher> make_race_finder(const Launch& launch);
/// How many the race finder has printed.
int& hazard_count();

}  // namespace softgpu
