//! `sparsemill serve`: a server with no scheduler, for other programs to use.

use sparsemill_core::{Failure, machine};
use sparsemill_kernels::SimdLevel;
use sparsemill_proto::transport;
use sparsemill_server::JobIdentity;

use crate::cli::ServeArgs;
use crate::{console, logging};

pub fn run(args: &ServeArgs) -> Result<(), Failure> {
    let (level, listener) = (SimdLevel::from_env()?, transport::listen(&args.listen, "--listen")?);
    logging::start(None, true);
    console::result(listener.local_addr().map_err(Failure::run)?)?;
    let job = JobIdentity { incarnation: 0, workers: args.workers };
    transport::runtime("server", machine::cores())?
        .block_on(sparsemill_server::serve(listener, job, level))
}
