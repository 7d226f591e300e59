/* Solves -u'' = 1 on [0, 1] by red-black over-relaxation. It never flushes its output.
 *
 *     mpicc -O2 relax.c -o relax
 *     mpiexec -n 2 ./relax 1.5
 *
 * To tune the relaxation factor:
 *
 *     optuna-mn run --framework mpi --ranks 4 --ranks-per-trial 2 --trials 20 \
 *         --minimize residual --step sweep --pruner auto -- ./relax '{omega~uniform(1,1.99)}'
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define POINTS 64 /* on each rank */

static double u[POINTS + 2];

static void exchange_edges(int left, int right) {
    MPI_Sendrecv(&u[1], 1, MPI_DOUBLE, left, 0, &u[POINTS + 1], 1, MPI_DOUBLE, right, 0,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(&u[POINTS], 1, MPI_DOUBLE, right, 1, &u[0], 1, MPI_DOUBLE, left, 1,
                 MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    double omega = argc > 1 ? atof(argv[1]) : 1.0;
    int sweeps = argc > 2 ? atoi(argv[2]) : 500;
    int left = rank > 0 ? rank - 1 : MPI_PROC_NULL;
    int right = rank < ranks - 1 ? rank + 1 : MPI_PROC_NULL;
    double h = 1.0 / (POINTS * ranks + 1);

    for (int sweep = 1; sweep <= sweeps; sweep++) {
        for (int colour = 1; colour <= 2; colour++) {
            for (int i = colour; i <= POINTS; i += 2)
                u[i] += omega * ((u[i - 1] + u[i + 1] + h * h) / 2 - u[i]);
            exchange_edges(left, right);
        }
        if (sweep % 50 == 0) {
            double mine = 0, sum;
            for (int i = 1; i <= POINTS; i++) {
                double r = (u[i - 1] - 2 * u[i] + u[i + 1]) / (h * h) + 1;
                mine += h * r * r;
            }
            MPI_Allreduce(&mine, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
            if (rank == 0) printf("sweep %6d  residual %.6E\n", sweep, sum);
        }
    }
    MPI_Finalize();
    return 0;
}
