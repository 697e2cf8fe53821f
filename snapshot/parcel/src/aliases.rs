//! The names of release 0.1, which stay so that its users' code compiles.

use std::io::{self, BufRead};

use serde::de::DeserializeOwned;

use crate::{Bundle, FileDigest, HashedFile, LayerCache, SourceFile};

/// Another name for [`FileDigest`].
pub type Label = FileDigest;
/// Another name for [`HashedFile`].
pub type Parcel = HashedFile;
/// Another name for [`LayerCache`].
pub type Shelf = LayerCache;
/// Another name for [`SourceFile`].
pub type Source = SourceFile;

impl<R: BufRead, M: DeserializeOwned> Bundle<R, M> {
    /// Another name for [`metadata`](Self::metadata).
    pub fn note(&self) -> &M {
        self.metadata()
    }
}

impl LayerCache {
    /// Another name for [`hash_files`](Self::hash_files).
    pub fn label(&self, sources: Vec<SourceFile>) -> io::Result<Vec<HashedFile>> {
        self.hash_files(sources)
    }
}
