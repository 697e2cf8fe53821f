//! One node's client of the shared in-memory object store, which fails as its [`Fault`] says.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use tokio::sync::watch;

use super::Fault;

#[derive(Debug)]
pub(super) struct FaultyStore {
    inner: Arc<InMemory>,
    fault: watch::Receiver<Fault>,
}

fn injected_error() -> Error {
    Error::Generic { store: "memory", source: "the test has cut the connection".into() }
}

impl FaultyStore {
    pub(super) fn new(inner: Arc<InMemory>, fault: watch::Receiver<Fault>) -> Self {
        Self { inner, fault }
    }

    fn fault(&self) -> Fault {
        *self.fault.borrow()
    }

    async fn read<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        if self.fault().stops_request(false) {
            return Err(injected_error());
        }
        request.await
    }

    async fn write<T>(&self, request: impl Future<Output = Result<T>>) -> Result<T> {
        let fault = self.fault();
        if fault.stops_request(true) {
            return Err(injected_error());
        }
        let reply = request.await;
        if fault.loses_reply(true) {
            return Err(injected_error());
        }
        reply
    }
}

impl fmt::Display for FaultyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("memory")
    }
}

#[async_trait]
impl ObjectStore for FaultyStore {
    async fn put_opts(&self, path: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        self.write(self.inner.put_opts(path, payload, options)).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.write(self.inner.put_multipart_opts(path, options)).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.read(self.inner.get_opts(path, options)).await
    }

    fn delete_stream(&self, paths: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let fault = self.fault();
        if fault.stops_request(true) {
            return paths.map(|_| Err(injected_error())).boxed();
        }
        let replies = self.inner.delete_stream(paths);
        if fault.loses_reply(true) {
            return replies.map(|_| Err(injected_error())).boxed();
        }
        replies
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        if self.fault().stops_request(false) {
            return stream::iter([Err(injected_error())]).boxed();
        }
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.read(self.inner.list_with_delimiter(prefix)).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.write(self.inner.copy_opts(from, to, options)).await
    }
}
