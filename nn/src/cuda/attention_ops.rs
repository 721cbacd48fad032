//! The operations of transformers, as the launches that they queue.

use sparsemill_core::Result;

use super::backend::Cuda;
use super::program::{Attending, Matrix, Rescaling};
use super::queue::Launcher;
use crate::attention_ops::{AttentionOps, Sequences};
use crate::backend::{Backend, Tensor};

impl Cuda {
    /// `outputs` are the gradients of the projections and of each sequence's bias, and the queries' sums.
    fn attending(
        &mut self,
        sequences: Sequences,
        [projections, bias, results]: [Tensor; 3],
        outputs: [Tensor; 3],
    ) -> impl Fn(&Launcher) -> Attending + use<> {
        let starts = Vec::from_iter(sequences.0.iter().map(|start| start - sequences.0[0]));
        let owners = (0..).zip(sequences.rows()).flat_map(|(at, rows)| rows.map(move |_| at));
        let (starts, owners) =
            (self.queue.list(&starts), self.queue.list(&Vec::<u32>::from_iter(owners)));
        let [projections, bias, results] = self.matrices([projections, bias, results]);
        let heads = Matrix {
            rows: results.rows * bias.rows,
            columns: results.columns / bias.rows,
            ..results
        };
        let [of_projections, of_bias, sums] = self.matrices(outputs);
        move |on| Attending {
            projections,
            bias,
            heads,
            of_projections,
            of_bias,
            starts: on.at(starts),
            sequences: on.at(owners),
            sums: sums.values.cast(),
        }
    }
}

impl AttentionOps for Cuda {
    fn rms_norm(&mut self, input: Tensor) -> Result<[Tensor; 2]> {
        let results =
            [self.queue.allocate(input.rows, input.columns)?, self.queue.allocate(input.rows, 1)?];
        let [input, normalized, factors] = self.matrices([input, results[0], results[1]]);
        let args = Rescaling { input, normalized, gradient: input, factors: factors.values };
        self.queue.push(move |on| on.kernels.rms_norm.launch(input.row_threads(), &args));
        Ok(results)
    }

    fn rms_norm_backward(
        &mut self,
        [normalized, factors]: [Tensor; 2],
        gradient: Tensor,
        of_input: Tensor,
    ) -> Result<()> {
        let [input, normalized, gradient, factors] =
            self.matrices([of_input, normalized, gradient, factors]);
        let args = Rescaling { input, normalized, gradient, factors: factors.values };
        self.queue.push(move |on| on.kernels.rms_norm_backward.launch(input.row_threads(), &args));
        Ok(())
    }

    fn attend(&mut self, sequences: Sequences, [projections, bias]: [Tensor; 2]) -> Result<Tensor> {
        let result = self.queue.allocate(projections.rows, projections.columns / 3)?;
        let attending = self.attending(sequences, [projections, bias, result], [result; 3]);
        self.queue.push(move |on| {
            let args = attending(on);
            on.kernels.attend.launch(args.heads.row_threads(), &args)
        });
        Ok(result)
    }

    /// Each sequence gets rows of its own for the bias's gradient, which are then added up.
    fn attend_backward(
        &mut self,
        sequences: Sequences,
        [projections, bias]: [Tensor; 2],
        gradient: Tensor,
        of_bias: Tensor,
    ) -> Result<Tensor> {
        let heads = Vec::from_iter(sequences.rows().flat_map(|_| 0..bias.rows as u32));
        let outputs @ [result, by_sequence, _] = [
            self.queue.allocate(projections.rows, projections.columns)?,
            self.queue.zeros(heads.len(), bias.columns)?,
            self.queue.allocate(projections.rows * bias.rows, 2)?,
        ];
        let attending = self.attending(sequences, [projections, bias, gradient], outputs);
        self.queue.push(move |on| {
            let (args, kernels) = (attending(on), on.kernels);
            let all =
                [&kernels.attend_to_queries, &kernels.attend_to_keys, &kernels.attend_to_bias];
            all.into_iter().try_for_each(|kernel| kernel.launch(args.heads.row_threads(), &args))
        });
        self.scatter_add(by_sequence, &heads, of_bias).map(|()| result)
    }
}
