"""`fuser-opt`: xDSL's driver with our dialects and passes."""
