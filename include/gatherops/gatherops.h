#pragma once

// The whole public API.

#include "gatherops/attention.h"
#include "gatherops/boxes.h"
#include "gatherops/context.h"
#include "gatherops/deform_attn.h"
#include "gatherops/error.h"
#include "gatherops/lookup.h"
#include "gatherops/map_tensors.h"
#include "gatherops/points.h"
#include "gatherops/rope.h"
#include "gatherops/sparse.h"
#include "gatherops/tensor.h"
#include "gatherops/thread_pool.h"
#include "gatherops/version.h"
