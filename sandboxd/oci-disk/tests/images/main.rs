//! Images from files and from a mock registry, checked by e2fsprogs. tests/sdk/test_images.py boots them.

mod layers;
mod made;
mod pulls;
