#include "runtime/fields.h"

#include <algorithm>
#include <sstream>
#include <stdexcept>

namespace headwise {

std::vector<std::string> split_names(const char* names) {
    std::vector<std::string> found;
    std::istringstream text(names);
    for (std::string name; std::getline(text >> std::ws, name, ',');) found.push_back(name);
    return found;
}

int index_of_name(const std::vector<std::string>& names, const std::string& name) {
    const auto found = std::find(names.begin(), names.end(), name);
    if (found == names.end()) throw std::invalid_argument("the core knows no \"" + name + "\"");
    return int(found - names.begin());
}

}  // namespace headwise
