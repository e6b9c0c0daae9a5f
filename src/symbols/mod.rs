//! The binaries that addresses belong to.

mod image;

pub use image::Image;
