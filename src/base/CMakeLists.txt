hearth_library(base dependency::json Threads::Threads m)
