//! The gateway as a guest sees it, frame by frame, with mock servers on the loopback interface.

#[cfg(feature = "cli")]
mod binary;
mod client;
mod connections;
mod mock;
mod policy;
mod requests;
mod rig;
mod routes;
mod runtimes;
