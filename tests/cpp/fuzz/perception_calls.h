#pragma once

#include "arguments.h"

namespace gatherops::fuzz {

bool compare_boxes(Arguments& draw);
bool search_points(Arguments& draw);
bool number_sites(Arguments& draw);
bool link_rows(Arguments& draw);

}  // namespace gatherops::fuzz
