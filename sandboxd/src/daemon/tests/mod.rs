//! Tests of the daemon's logic. They run the whole daemon, with a stand-in in place of KVM.

mod adoption;
mod backup;
mod crash_points;
mod database;
mod fairness;
mod host;
mod metrics;
mod model;
mod nodes;
mod sandboxes;
mod stand_in;
mod stored_format;
mod transitions;
mod tree;
